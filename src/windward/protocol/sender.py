"""The version of a message's sender, by which the leader tells whether it can apply a message in the inbox."""

import msgspec

from windward.model.version import VERSION
from windward.protocol import worker_api


class Sender(msgspec.Struct, frozen=True, rename={"version": "windward_version", "protocol": "worker_protocol"}):
    """Two more fields of an encoded message, which the message's own type ignores. 0.1.0 sends neither."""

    version: str | None = None
    protocol: int | None = None


def add_sender(message: bytes) -> bytes:
    """Return an encoded message with this process's version and worker protocol added."""
    fields = msgspec.msgpack.decode(message, type=dict[str, msgspec.Raw])
    return msgspec.msgpack.encode(fields | msgspec.to_builtins(Sender(VERSION, worker_api.PROTOCOL)))


def command_problem(sender: Sender) -> str | None:
    """Return why this leader must not apply the sender's command. A newer one may have options that it would ignore."""
    if sender.version is None or sender.version == VERSION:
        return None
    from packaging.version import Version  # Slow to import, and rarely needed.

    if Version(sender.version) <= Version(VERSION):
        return None
    return (
        f"Nothing was changed, since this is Windward {sender.version} and the server that schedules is {VERSION}. "
        "Restart that server on the new version."
    )
