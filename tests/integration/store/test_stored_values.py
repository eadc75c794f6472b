"""Structs that are encrypted before they are stored keep their field names, which no migration could change."""

import msgspec
import pytest

from windward.model.connections import ConnectionSpec
from windward.protocol.task_api import StateValue, VariableRow


@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        (VariableRow, {"text": "v", "secrets": ["s"]}),
        (StateValue, {"value": b"1", "secrets": ["s"]}),
        (
            ConnectionSpec,
            dict.fromkeys(("conn_id", "conn_type", "description", "host", "login", "password", "schema", "extra"), "x")
            | {"port": 1},
        ),
    ],
)
def test_an_encrypted_struct_keeps_its_fields(kind, stored):
    value = msgspec.msgpack.decode(msgspec.msgpack.encode(stored), type=kind)

    assert msgspec.msgpack.decode(msgspec.msgpack.encode(value)) == stored
