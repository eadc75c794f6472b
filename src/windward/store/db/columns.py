"""Column types and SQL expressions that behave the same on every database."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from windward.model.errors import WindwardError
from windward.model.records import SecretDict, SecretText, stored_secrets
from windward.secrets.cipher import Cipher

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_Word = sa.String(32).with_variant(sa.Text(collation="C"), "postgresql")
_Json = sa.Text().with_variant(mysql.LONGTEXT(), "mysql").with_variant(sa.Text(collation="C"), "postgresql")
Blob = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql")
_NaiveDateTime = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql")

#: The start of an encrypted value. Plain JSON cannot start like this.
ENCRYPTED_PREFIX = "sealed:"
#: Plain text can start with anything, so text counts as encrypted only if a whole Fernet token follows the prefix.
_ENCRYPTED_TEXT = re.compile(rf"{ENCRYPTED_PREFIX}gAAAA[A-Za-z0-9_=-]{{95,}}")
#: The cipher of each open store. Column types are shared, and can tell stores apart only by their dialect objects.
CIPHERS: WeakKeyDictionary[sa.Dialect, Cipher] = WeakKeyDictionary()

#: A longer list is sent as one parameter. SQLite takes 32,766 parameters in a statement, and PostgreSQL 65,535.
_MAX_PARAMETERS = 500


class _PostgresText(sa.TypeDecorator[str]):
    """Text that sorts by code point. NUL, which PostgreSQL rejects, is escaped in a way that keeps the order."""

    impl = sa.Text(collation="C")
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\1", "\1\3").replace("\0", "\1\2")

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\1\2", "\0").replace("\1\3", "\1")


Name = sa.String(250).with_variant(_PostgresText(), "postgresql")
#: The longest key that keeps an XCom's primary key within MySQL's 3,072 bytes.
Key = sa.String(512).with_variant(_PostgresText(), "postgresql")
Digest = sa.String(32).with_variant(_PostgresText(), "postgresql")
LongText = sa.Text().with_variant(mysql.LONGTEXT(), "mysql").with_variant(_PostgresText(), "postgresql")


class UnreadableValueError(Exception):
    """A stored value cannot be decoded. The store raises `DamagedRowError` in its place.

    It is not a `WindwardError`, which callers would take for a rejected request.
    """

    def __init__(self, kind: sa.types.TypeEngine[Any]) -> None:
        self.decoder = decoder_of(kind)


class UtcDateTime(sa.TypeDecorator[datetime]):
    """A timezone-aware datetime, stored as UTC to the microsecond."""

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
    """A value of the type `kind`, stored as JSON. If `lenient`, a damaged value is read as `UnreadableJson`."""

    impl = _Json
    cache_ok = True

    def __init__(self, kind: Any, lenient: bool = False) -> None:
        super().__init__()
        self.kind, self.lenient = kind, lenient

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else msgspec.json.encode(value).decode()

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        if value is None:
            return None
        try:
            return msgspec.json.decode(value, type=self.kind)
        except (msgspec.DecodeError, TypeError, UnicodeError) as error:
            if not self.lenient:
                raise UnreadableValueError(self) from None
            return UnreadableJson(str(error))


class UnreadableJson(msgspec.Struct, frozen=True):
    """The value of a lenient column that cannot be decoded, so that one bad row does not hide the others."""

    error: str


class UserJson(sa.TypeDecorator[Any]):
    """A user's JSON object, encrypted if it holds a secret. It is ASCII, so that NUL, NaN and any integer survive."""

    impl = _Json
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str:
        if not isinstance(value, SecretDict):
            return json.dumps(value)
        return value.lost or _encrypt(value, dialect)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        if value is None:
            return None
        if not isinstance(value, str) or not value.startswith(ENCRYPTED_PREFIX):
            with contextlib.suppress(TypeError, ValueError):
                if isinstance(fields := json.loads(value), dict):
                    return fields
            raise UnreadableValueError(self)
        decrypted = SecretDict()
        try:
            fields, decrypted.secrets = _decrypt(value, dialect)
            decrypted.update(fields)
        except WindwardError:
            decrypted.lost = value
        return decrypted


class UserText(sa.TypeDecorator[str]):
    """A note or a description. It is encrypted if it holds a secret."""

    impl = LongText
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        if isinstance(value, SecretText) and value.lost:
            return value.lost
        # Text that only looks encrypted is encrypted too, so that it reads back as it was written.
        if isinstance(value, SecretText) or (value and _ENCRYPTED_TEXT.fullmatch(value)):
            return _encrypt(value, dialect)
        return value

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        if not isinstance(value, str) or not _ENCRYPTED_TEXT.fullmatch(value):
            return value
        try:
            text, secrets = _decrypt(value, dialect)
        except WindwardError:
            decrypted = SecretText("(encrypted with a key that is gone)")
            decrypted.lost = value
        else:
            decrypted = SecretText(text)
            decrypted.secrets = secrets
        return decrypted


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


class _Seconds(sa.TypeDecorator[float]):
    impl = sa.Double()
    cache_ok = True

    def process_bind_param(self, value: float | None, dialect: sa.Dialect) -> float | None:
        """Replace NaN and infinity, which MySQL does not have."""
        return None if value is None or math.isnan(value) else max(-1e300, min(value, 1e300))


class SecondsBetween(FunctionElement[float]):
    """The seconds from one datetime column to another, to the microsecond."""

    type = _Seconds()
    inherit_cache = True


class Now(FunctionElement[datetime]):
    """The current time by the database's clock, which all servers share."""

    type = UtcDateTime()
    inherit_cache = True


class _ListParameter(sa.TypeDecorator[Any]):
    """A list of a column's values as one parameter: an array on PostgreSQL, and JSON on SQLite."""

    impl = sa.types.NullType
    cache_ok = True

    def __init__(self, item: sa.types.TypeEngine[Any]) -> None:
        super().__init__()
        self.item = item

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> Any:
        encode = self.item.dialect_impl(dialect).bind_processor(dialect)
        items = list(map(encode, value)) if encode else value
        return items if dialect.name == "postgresql" else json.dumps(items)


class _InList(FunctionElement[Any]):
    """The list that follows IN. Its two clauses hold the same values: as one parameter, and as one for each."""

    inherit_cache = True


def cipher_of(tx: sa.Connection) -> Cipher:
    """Return the cipher of the store that a transaction belongs to."""
    return CIPHERS[tx.dialect]


def decoder_of(kind: sa.types.TypeEngine[Any]) -> object:
    """Return an object that is equal for column types that are decoded alike, or None if decoding cannot fail."""
    if isinstance(kind, UtcDateTime | UserJson):
        return type(kind)
    if isinstance(kind, EnumText) or (isinstance(kind, StructJson) and not kind.lenient):
        return kind.kind
    return None


def among(
    column: sa.ColumnElement[Any], values: Collection[Any] | sa.Select[Any], *, packed: bool = False
) -> sa.ColumnElement[bool]:
    """Return `column IN values` for a subquery or a list of any length. `packed` makes any list one parameter."""
    if isinstance(values, sa.Select) or not values or (len(values) <= _MAX_PARAMETERS and not packed):
        return column.in_(values)
    kind = sa.BigInteger() if isinstance(column.type, sa.Integer) else column.type
    items = list(values)
    both = sa.bindparam(None, items, type_=_ListParameter(kind)), sa.bindparam(None, items, type_=kind, expanding=True)
    return column.bool_op("IN")(_InList(*both))


def ordered(tx: sa.Connection, column: sa.ColumnElement[Any], *, descends: bool) -> sa.ColumnElement[Any]:
    """Return a sort order with NULL lowest. Only PostgreSQL needs a clause, which bypasses a plain index."""
    if tx.dialect.name == "postgresql" and getattr(column, "nullable", True):
        return column.desc().nulls_last() if descends else column.nulls_first()
    return column.desc() if descends else column


def _encrypt(value: object, dialect: sa.Dialect) -> str:
    return ENCRYPTED_PREFIX + CIPHERS[dialect].encrypt(json.dumps([value, stored_secrets(value)]).encode()).decode()


def _decrypt(stored: str, dialect: sa.Dialect) -> Any:
    """Return the value and the list of its secrets."""
    return json.loads(CIPHERS[dialect].decrypt(stored.removeprefix(ENCRYPTED_PREFIX).encode(), "The value"))


@compiles(SecondsBetween)
def _seconds_between(element: SecondsBetween, compiler: SQLCompiler, **options: Any) -> str:
    start, end = (compiler.process(clause, **options) for clause in element.clauses)
    # SQLite's own functions stop at milliseconds, so the fractions are taken from the text.
    days = f"julianday(substr({end}, 1, 19)) - julianday(substr({start}, 1, 19))"
    return {
        "sqlite": f"((round(({days}) * 86400) * 1e6 + substr({end}, 21) - substr({start}, 21)) / 1e6)",
        "postgresql": f"CAST(EXTRACT(EPOCH FROM {end} - {start}) AS DOUBLE PRECISION)",
        "mysql": f"(TIMESTAMPDIFF(MICROSECOND, {start}, {end}) / 1e6)",
    }[compiler.dialect.name]


@compiles(Now)
def _now(element: Now, compiler: SQLCompiler, **options: Any) -> str:
    return {
        "sqlite": "(strftime('%Y-%m-%d %H:%M:%f', 'now') || '000')",
        "postgresql": "(clock_timestamp() AT TIME ZONE 'UTC')",
        "mysql": "UTC_TIMESTAMP(6)",
    }[compiler.dialect.name]


@compiles(_InList)
def _in_list(element: _InList, compiler: SQLCompiler, **options: Any) -> str:
    packed, separate = element.clauses
    if compiler.dialect.name == "mysql":  # PyMySQL inlines the values, so their number has no limit.
        return compiler.process(separate, **options)
    parameter = compiler.process(packed, **options)
    if compiler.dialect.name == "sqlite":
        return f"(SELECT value FROM json_each({parameter}))"
    item = separate.type.compile(compiler.dialect).partition(" COLLATE")[0]
    return f"(SELECT unnest(CAST({parameter} AS {item}[])))"
