"""The messages of the worker protocol, samples of each, and the recording of a protocol.

To record the current protocol, run `../.venv/bin/python -m support.worker_protocol` in `tests/`.
"""

import base64
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, Union, get_args

import msgspec
from msgspec import inspect

from windward.model.nodes import Node
from windward.protocol import local_worker, wire, worker_api
from windward.protocol.jobs import Stop
from windward.protocol.task_api import Query, Reply, Request
from windward.protocol.worker_api import TaskWrite
from windward.scheduler.messages import WorkerMessage

RECORDINGS = Path(__file__).parents[1] / "unit/protocol/recordings"

#: The type of each message, by the name under which it is recorded.
FROM_WORKER = {
    "claim": worker_api.Claim,
    "renew": Node,
    "files": worker_api.SyncRequest,
    "post": worker_api.TaskMessage,
    "broker heartbeat": worker_api.WorkerHeartbeat,
    "from a local worker": local_worker.FromWorker,
    "a local worker's folder": local_worker.WorkerInfo,
    "forwarded by a standby": WorkerMessage,
}
TO_WORKER = {
    "response to claim": worker_api.ClaimResponse | None,
    "response to renew": worker_api.HeartbeatResponse,
    "response to files": worker_api.SyncResponse,
    "response to post": Reply,
    # Only the server that has started a local worker gives it new work.
    "to an adopted local worker": (
        local_worker.Attach | local_worker.UpdateSecrets | Stop | local_worker.AdoptTriggers | local_worker.Drain
    ),
    "leader's reply to claim": worker_api.Claim.reply_type,
    **{
        f"reply to {request.__struct_config__.tag}": request.reply_type
        for request in get_args(TaskWrite | Query)
        if issubclass(request, Request)
    },
}

#: By the name under which it is recorded: each plain type, and its sample values.
_SCALARS = {
    "Any": (Any, ["any"]),
    "None": (None, [None]),
    "Bool": (bool, [True, False]),
    "Int": (int, [2]),
    "Float": (float, [1.5]),
    "Str": (str, ["text"]),
    "Bytes": (bytes, [b"bytes"]),
    "DateTime": (datetime, [datetime(2024, 5, 6, 7, 8, 9, tzinfo=UTC)]),
    "TimeDelta": (timedelta, [timedelta(seconds=90)]),
    "Raw": (msgspec.Raw, [msgspec.Raw(wire.encode("raw"))]),
    "Custom": (list[str], [wire.Secrets(["secret"])]),
}


def samples(kind):
    """Return encoded messages of a type. Together they have every field, member of a union and value of an enum."""
    return [wire.encode(value) for value in _values(inspect.type_info(kind), ())]


def _values(info, parents):
    match info:
        case inspect.StructType(cls=cls, fields=fields):
            if parents.count(cls) > 1:  # A recursive type.
                return []
            columns = [_values(field.type, (*parents, cls)) for field in fields]
            return [
                cls(**{field.name: value for field, value in zip(fields, row, strict=True)}) for row in _rows(columns)
            ]
        case inspect.UnionType(types=members):
            return [value for member in members for value in _values(member, parents)]
        case inspect.CollectionType(item_type=item):
            return [_values(item, parents), () if isinstance(info, inspect.VarTupleType) else []]
        case inspect.TupleType(item_types=items):
            return _rows([_values(item, parents) for item in items])
        case inspect.DictType(key_type=key, value_type=value):
            return [dict([row]) for row in _rows([_values(key, parents), _values(value, parents)])] + [{}]
        case inspect.EnumType(cls=cls):
            return list(cls)
        case inspect.LiteralType(values=values):
            return list(values)
    return _SCALARS[_scalar_name(info)][1]


def _scalar_name(info):
    return type(info).__name__.removesuffix("Type")


def _rows(columns):
    """Return just enough rows to use every value of each column. A column's last value fills the rest."""
    count = max(map(len, columns), default=1) if all(columns) else 0
    return [tuple(column[min(number, len(column) - 1)] for column in columns) for number in range(count)]


def record(types):
    """Return a recording of these messages: the samples and the type of each, and the structs that they use."""
    messages, structs = {}, {}
    for name, kind in types.items():
        encoded = [base64.b64encode(sample).decode() for sample in samples(kind)]
        messages[name] = {"type": _describe(inspect.type_info(kind), structs), "samples": encoded}
    return {"structs": structs, "messages": messages}


def _describe(info, structs):
    """Return a type as JSON, and add the structs that it uses to `structs`."""
    match info:
        case inspect.StructType(cls=cls, fields=fields):
            if cls.__name__ not in structs:
                options = {
                    name: getattr(info, name) for name in ("tag", "tag_field", "array_like") if getattr(info, name)
                }
                described = structs[cls.__name__] = {"options": options, "required": {}, "optional": {}}
                for field in fields:
                    group = "required" if field.required else "optional"
                    described[group][field.encode_name] = _describe(field.type, structs)
            return ["struct", cls.__name__]
        case inspect.UnionType(types=members):
            return ["union", *(_describe(member, structs) for member in members)]
        case inspect.CollectionType(item_type=item):
            return ["list", _describe(item, structs)]
        case inspect.TupleType(item_types=items):
            return ["tuple", *(_describe(item, structs) for item in items)]
        case inspect.DictType(key_type=key, value_type=value):
            return ["dict", _describe(key, structs), _describe(value, structs)]
        case inspect.EnumType(cls=cls):
            return ["literal", *(member.value for member in cls)]
        case inspect.LiteralType(values=values):
            return ["literal", *values]
    return _scalar_name(info)


def recorded_type(recording, name):
    """Return a type that accepts the same messages as the recorded one did."""

    def build(description, parents):
        match description:
            case ["struct", struct_name]:
                if struct_name in parents:
                    return Any
                struct, parents = recording["structs"][struct_name], (*parents, struct_name)
                fields = [(field, build(kind, parents)) for field, kind in struct["required"].items()]
                fields += [(field, build(kind, parents), None) for field, kind in struct["optional"].items()]
                return msgspec.defstruct(struct_name, fields, **struct["options"])
            case ["literal", *values]:
                return Literal[tuple(values)]
            case [container, *parts]:
                generic = {"union": Union, "list": list, "tuple": tuple, "dict": dict}[container]
                return generic[tuple(build(part, parents) for part in parts)]
        return _SCALARS[description][0]

    return build(recording["messages"][name]["type"], ())


def recording_path(protocol):
    return RECORDINGS / f"protocol-{protocol}.json"


if __name__ == "__main__":
    sections = []
    for section, entries in record(FROM_WORKER | TO_WORKER).items():
        lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
        sections.append(f'"{section}": {{\n' + ",\n".join(lines) + "\n}")
    recording_path(worker_api.PROTOCOL).write_text("{" + ",\n".join(sections) + "}\n")
