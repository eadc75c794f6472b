"""Column types that behave the same on every database."""

import contextlib
import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from windward.model.errors import WindwardError
from windward.model.records import SecretDict, SecretText, stored_secrets
from windward.secrets.cipher import Cipher


class _PostgresText(sa.TypeDecorator[str]):
    """Ordered by code point. PostgreSQL refuses NUL, so that is escaped, in a way that keeps the order."""

    impl = sa.Text(collation="C")
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\1", "\1\3").replace("\0", "\1\2")

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\1\2", "\0").replace("\1\3", "\1")


Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Name = sa.String(250).with_variant(_PostgresText(), "postgresql")
#: The longest that leaves an XCom's primary key within MySQL's 3,072 bytes.
Key = sa.String(512).with_variant(_PostgresText(), "postgresql")
Digest = sa.String(32).with_variant(_PostgresText(), "postgresql")
LongText = sa.Text().with_variant(mysql.LONGTEXT(), "mysql").with_variant(_PostgresText(), "postgresql")
_Word = sa.String(32).with_variant(sa.Text(collation="C"), "postgresql")
_Json = sa.Text().with_variant(mysql.LONGTEXT(), "mysql").with_variant(sa.Text(collation="C"), "postgresql")
Blob = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql")
_NaiveDateTime = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql")

#: What encrypted JSON starts with, and plain JSON cannot.
ENCRYPTED_PREFIX = "sealed:"
#: Text can start with anything, so it takes a whole Fernet token to count as encrypted.
_SEALED_TEXT = re.compile(rf"{ENCRYPTED_PREFIX}gAAAA[A-Za-z0-9_=-]{{95,}}")
#: A column type is shared by all stores, and can tell them apart only by their dialect objects.
CIPHERS: WeakKeyDictionary[sa.Dialect, Cipher] = WeakKeyDictionary()


def cipher_of(tx: sa.Connection) -> Cipher:
    return CIPHERS[tx.dialect]


class UnreadableValueError(Exception):
    """No WindwardError, which would be taken for a refusal. The store raises DamagedRowError for it."""

    def __init__(self, kind: sa.types.TypeEngine[Any]) -> None:
        self.decoder = decoder_of(kind)


def decoder_of(kind: sa.types.TypeEngine[Any]) -> object:
    """The same for columns that are decoded alike, and None for those that cannot raise."""
    if isinstance(kind, UtcDateTime | UserJson):
        return type(kind)
    return kind.kind if isinstance(kind, EnumText) or (isinstance(kind, StructJson) and not kind.spare) else None


class UtcDateTime(sa.TypeDecorator[datetime]):
    """An aware time, stored as UTC to the microsecond."""

    impl = _NaiveDateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and datetime.astimezone(value, UTC).replace(tzinfo=None)

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> Callable[[Any], datetime | None]:
        parse = self.impl_instance.result_processor(dialect, coltype)

        def read(value: Any) -> datetime | None:
            try:
                moment: datetime | None = parse(value) if parse else value
                return None if moment is None else moment.replace(tzinfo=UTC)
            except (AttributeError, TypeError, ValueError):
                raise UnreadableValueError(self) from None

        return read


class StructJson(sa.TypeDecorator[Any]):
    """One of our own structs, as JSON."""

    impl = _Json
    cache_ok = True

    def __init__(self, kind: Any, spare: bool = False) -> None:
        """The readers of a `spare` one can do without it, since it is a note or will be written again."""
        super().__init__()
        self.kind, self.spare = kind, spare

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else msgspec.json.encode(value).decode()

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        if value is None:
            return None
        try:
            return msgspec.json.decode(value, type=self.kind)
        except (msgspec.DecodeError, TypeError, UnicodeError) as error:
            if not self.spare:
                raise UnreadableValueError(self) from None
            return UnreadableJson(str(error))


class UnreadableJson(msgspec.Struct, frozen=True):
    """Stands for a spare document that cannot be decoded, so that one bad row does not hide the rest."""

    why: str


class UserJson(sa.TypeDecorator[Any]):
    """A user's JSON, kept as ASCII so that NUL, NaN and any integer survive."""

    impl = _Json
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str:
        if not isinstance(value, SecretDict):
            return json.dumps(value)
        content = json.dumps([value, value.secrets]).encode()
        return value.lost or ENCRYPTED_PREFIX + CIPHERS[dialect].encrypt(content).decode()

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        if value is None:
            return None
        if not isinstance(value, str) or not value.startswith(ENCRYPTED_PREFIX):
            with contextlib.suppress(TypeError, ValueError):
                if isinstance(fields := json.loads(value), dict):
                    return fields
            raise UnreadableValueError(self)
        opened = SecretDict()
        try:
            fields, opened.secrets = json.loads(
                CIPHERS[dialect].decrypt(value.removeprefix(ENCRYPTED_PREFIX).encode(), "It")
            )
            opened.update(fields)
        except WindwardError:
            opened.lost = value
        return opened


class UserText(sa.TypeDecorator[str]):
    """A note or a description. It is encrypted if it holds a secret."""

    impl = LongText
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        if isinstance(value, SecretText) and value.lost:
            return value.lost
        # Text that only looks encrypted is encrypted too, so that it reads back as it was written.
        if isinstance(value, SecretText) or (value and _SEALED_TEXT.fullmatch(value)):
            return (
                ENCRYPTED_PREFIX
                + CIPHERS[dialect].encrypt(json.dumps([value, stored_secrets(value)]).encode()).decode()
            )
        return value

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        if not isinstance(value, str) or not _SEALED_TEXT.fullmatch(value):
            return value
        try:
            text, secrets = json.loads(CIPHERS[dialect].decrypt(value.removeprefix(ENCRYPTED_PREFIX).encode(), "It"))
        except WindwardError:
            opened = SecretText("(encrypted with a key that is gone)")
            opened.lost = value
        else:
            opened = SecretText(text)
            opened.secrets = secrets
        return opened


class EnumText(sa.TypeDecorator[Any]):
    """An enum, stored as its value."""

    impl = _Word
    cache_ok = True

    def __init__(self, kind: Any) -> None:
        super().__init__()
        self.kind = kind
        self._members = {str(member.value): member for member in kind}

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else str(value.value)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        try:
            return None if value is None else self._members[value]
        except KeyError:
            raise UnreadableValueError(self) from None
