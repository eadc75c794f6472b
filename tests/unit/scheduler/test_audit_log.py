"""What the audit log takes from each command. The cases are generated from the commands' own fields."""

import json
import typing
from datetime import UTC, datetime
from types import SimpleNamespace

import msgspec
import pytest
from msgspec import inspect

from windward.protocol import commands, wire
from windward.protocol.reports import Report
from windward.protocol.wire import Secrets
from windward.queries import listings
from windward.queries.listings import Search
from windward.scheduler import audit
from windward.secrets.masking import Masker

NOW = datetime(2024, 1, 1, tzinfo=UTC)
#: Written apart from the product's list: the text fields that name what changed.
NAMES = {
    *("dag_id", "dag_ids", "run_id", "run_ids", "task_id", "task_ids", "tasks", "key", "name", "uri", "conn_id"),
    *("partition_key", "options", "user"),
}


def filled(kind, name=""):
    """Return a value of a type with every field set, in which only the fields of NAMES lack the word "private"."""
    text = name if name in NAMES else f"private {name}"
    match kind:
        case inspect.StructType():
            return kind.cls(**{field.name: filled(field.type, field.name) for field in kind.fields})
        case inspect.NamedTupleType():
            return kind.cls(*(filled(field.type, field.name) for field in kind.fields))
        case inspect.UnionType():
            return filled(kind.types[0], name)
        case inspect.CollectionType():
            return [filled(kind.item_type, name)]
        case inspect.TupleType():
            return tuple(filled(item, name) for item in kind.item_types)
        case inspect.DictType():
            return {filled(kind.key_type, name): filled(kind.value_type, name)}
        case inspect.CustomType():
            return kind.cls([text])
        case inspect.EnumType():
            return next(iter(kind.cls))
        case inspect.LiteralType():
            return kind.values[0]
    simple = {inspect.StrType: text, inspect.BytesType: text.encode(), inspect.DateTimeType: NOW}
    return simple.get(type(kind), 1)


def entries(sim):
    with sim.store.read() as tx:
        return listings.audit_entries(tx, Search(order=["id"], limit=1000)).rows


def record(sim, command):
    with sim.store.write() as tx:
        step = SimpleNamespace(unflushed_tx=tx, now=NOW, masker=Masker(), actor="ana", add_work=lambda **_: None)
        audit.record(step, command)


def test_no_field_of_any_command_reaches_the_log_unless_it_names_what_changed(sim):
    kinds = [kind for kind in typing.get_args(commands.Command) if kind is not commands.Batch]
    for kind in kinds:
        record(sim, filled(inspect.type_info(kind)))

    logged = entries(sim)

    assert len(logged) == len(kinds) > 20
    # "cHJpdmF0Z" is how bytes that start with the word are written in JSON.
    assert [entry for entry in logged if "private" in repr(entry) or "cHJpdmF0Z" in entry.detail] == []
    assert {"key": "key", "map_index": 1} in [json.loads(entry.detail) for entry in logged]


def test_a_field_that_is_added_to_a_command_is_not_recorded(sim):
    class SetPool(commands.SetPool, frozen=True):
        credentials: str = "private"

    record(sim, SetPool("db", 3))

    assert json.loads(entries(sim)[0].detail) == {"name": "db", "slots": 3}


def test_a_zero_is_recorded(sim):
    record(sim, commands.SetPool("db", 0))
    record(sim, commands.SetNote("etl", "one", "a note", "load", 0))

    assert [json.loads(entry.detail) for entry in entries(sim)] == [{"name": "db", "slots": 0}, {"map_index": 0}]


def test_an_entry_that_is_too_long_keeps_its_short_fields(sim):
    record(sim, commands.EmitAssetEvent("s3://" + "x" * 5000, "orders"))

    assert json.loads(entries(sim)[0].detail) == {"name": "orders", "too_long_to_keep": True}


def test_every_message_to_the_server_holds_its_secrets_in_the_type_that_only_the_wire_encodes():
    kinds = typing.get_args(commands.Command | commands.WriteRequest | Report)
    with_secrets = [kind for kind in kinds if "secrets" in kind.__struct_fields__]

    assert len(with_secrets) >= 8
    assert [kind for kind in with_secrets if typing.get_type_hints(kind)["secrets"] is not Secrets] == []


def test_secrets_cannot_be_serialized_or_printed_by_accident():
    command = commands.TriggerDagRun(dag_id="etl", secrets=Secrets(["hunter2"]))

    for encode in (msgspec.json.encode, msgspec.msgpack.encode, msgspec.to_builtins):
        with pytest.raises(TypeError):
            encode(command)
    assert "hunter2" not in repr(command)
    assert wire.decode(wire.encode(command), commands.Command) == command


def test_a_command_that_an_earlier_version_left_in_the_inbox_keeps_its_secrets():
    stored = msgspec.msgpack.encode({"type": "Trigger", "dag_id": "etl", "secrets": ["hunter2"]})

    assert list(wire.decode(stored, commands.Command).secrets) == ["hunter2"]
