"""Writes a large XCom to its file before the scheduler hears of it. The scheduler then commits only a reference."""

import contextlib
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from windward.model.errors import WindwardError
from windward.protocol import values
from windward.protocol.commands import SetXCom
from windward.protocol.requests import MAX_XCOM_IN_ROW, Offloaded, PushXCom
from windward.protocol.wire import Secrets
from windward.secrets.masking import Masker, secrets_of_xcom
from windward.settings import Settings
from windward.store import blobs
from windward.store.database import Store, StoreUnavailableError

#: How much stays in the row, so that a page can show a preview without the file.
HEAD_BYTES = 16 << 10


def is_large(value: bytes | None) -> bool:
    return len(value or b"") > MAX_XCOM_IN_ROW


def pushed(store: Store, settings: Settings, masker: Masker, name: str, push: PushXCom) -> PushXCom:
    """Whoever calls this calls `blobs.give_up` afterwards, whatever came of it."""
    head, offloaded = _written(store, settings, Masker(push.secrets, within=masker), name, push.key, push.value)
    return replace(push, value=head, offloaded=offloaded)


@contextlib.contextmanager
def set_by_hand(
    store: Store, settings: Settings, masker: Masker, command: SetXCom, of_run: Iterable[str]
) -> Iterator[SetXCom]:
    """The command to send within the block. `of_run` are the secrets of the run's conf."""
    if not command.value or not is_large(command.value):
        yield command
        return
    named = secrets_of_xcom(command.key, command.value, settings.core.sensitive_var_conn_names)
    masker, name = Masker([*named, *command.secrets, *of_run], within=masker), blobs.new_name()
    try:
        head, offloaded = _written(store, settings, masker, name, command.key, command.value)
        yield replace(command, value=head, offloaded=offloaded)
    finally:
        blobs.give_up(store, name)


def _written(
    store: Store, settings: Settings, masker: Masker, name: str, key: str, value: bytes
) -> tuple[bytes, Offloaded]:
    in_database = store.backend.is_shared and not settings.storage.xcom_path
    try:
        blobs.write(store, blobs.IN_DATABASE if in_database else settings.xcom_root, name, value)
    except StoreUnavailableError:
        raise
    except WindwardError as error:
        raise WindwardError(
            f"XCom {key!r} has {len(value):,} bytes and so goes to a file, but {error}. "
            "Check [storage] xcom_path, and the server's access to it."
        ) from None
    return values.head(value, HEAD_BYTES), Offloaded(name, len(value), Secrets(masker.found_in(value)))
