"""The serializers that XCom backends and providers call. They write Windward's encoding, and also read Airflow's."""

import json
from collections.abc import Iterator
from typing import Any

from windward.protocol import values
from windward.protocol.airflow_values import convert_value
from windward.sdk import parse_context

_AIRFLOW_TAG = b'"__classname__"'


def encode(value: object) -> bytes:
    """Return a value as JSON, in the form that the current dialect gives an XCom."""
    return values.encode(value, keep_nested_tuples=parse_context.dialect().rules.keeps_nested_tuples)


def decode(data: bytes) -> Any:
    """Rebuild a value from JSON that `encode` has returned, or that was stored under Airflow."""
    if _AIRFLOW_TAG in data and values.TAG.encode() not in data:
        data = convert_value(json.loads(data)).value
    return values.decode(data)


def serialize(o: object, depth: int = 0) -> Any:
    """Return a value as plain JSON data, in the form of an XCom. Raise TypeError if it cannot be stored."""
    return json.loads(encode(o))


def deserialize(o: object, full: bool = True, type_hint: Any = None) -> Any:
    """Rebuild a value from what `serialize` has returned."""
    return decode(json.dumps(o).encode())


class XComEncoder(json.JSONEncoder):
    """Writes any value that an XCom can hold."""

    def encode(self, o: Any) -> str:
        return "".join(self.iterencode(o))

    def iterencode(self, o: Any, _one_shot: bool = False) -> Iterator[str]:
        try:
            plain = serialize(o)
        except values.UnencodableError:
            if type(self).default is XComEncoder.default:
                raise
            plain = o  # The subclass knows more types.
        return super().iterencode(plain, _one_shot)

    def default(self, o: Any) -> Any:
        return serialize(o)


class XComDecoder(json.JSONDecoder):
    """Reads what `XComEncoder` has written, here or under Airflow."""

    def decode(self, s: str, *args: Any) -> Any:
        document = super().decode(s, *args)  # Callers expect JSONDecodeError for text that is not JSON.
        is_tagged = values.TAG in s or _AIRFLOW_TAG.decode() in s
        return decode(s.encode()) if is_tagged else document
