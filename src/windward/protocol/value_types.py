"""JSON encoders and decoders for dates, numbers, paths and data frames.

Types are matched by their exact name. So a subclass is never mistaken for its base class, and no library has to be
imported to check a type.
"""

import base64
import io
import pkgutil
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pendulum

#: The key that marks an object as a typed value: {"__type__": "date", "value": "2024-05-06"}.
TAG = "__type__"

#: A larger data frame with text is compressed, so its cells cannot be searched for secrets.
MAX_SEARCHABLE_FRAME_BYTES = 32 << 20

Tagged = dict[str, object]


class UnencodableError(TypeError):
    """A value cannot be stored in a form from which it could be rebuilt."""


def tagged(tag: str, value: object, **details: object) -> Tagged:
    """Return a type-tagged JSON object. The web UI shows `value`, and `details` are also needed to rebuild it."""
    return {TAG: tag, "value": value, **{name: detail for name, detail in details.items() if detail is not None}}


def type_name(cls: type) -> str:
    """Return a type's package and name, which stay the same when a library moves it between its modules."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def _zone_name(zone: tzinfo | None) -> str | None:
    """Return the IANA name of a zoneinfo, pendulum, pytz or dateutil time zone, or None if it has none."""
    if type_name(type(zone)) == "dateutil.tzfile":
        path = str(getattr(zone, "_filename", ""))
        return path.partition("zoneinfo/")[2] or None
    return getattr(zone, "key", None) or getattr(zone, "zone", None)


def _write_datetime(value: datetime) -> Tagged:
    return tagged("datetime", [value.isoformat(), _zone_name(value.tzinfo)], fold=value.fold or None)


def _write_pendulum(value: pendulum.DateTime) -> Tagged:
    # pendulum sets `fold` on every value, and with a zone the UTC offset already disambiguates the hour.
    fold = value.fold if value.tzinfo is None else None
    return tagged("pendulum", [datetime.isoformat(value), _zone_name(value.tzinfo)], fold=fold)


def _read_datetime(parts: list[Any], fold: int | None = None) -> datetime:
    text, zone = parts
    moment = datetime.fromisoformat(text)
    if not zone:
        return moment.replace(fold=fold or 0)
    # `astimezone` would shift a time in a daylight saving gap, and overflow in the years 1 and 9999.
    folds = (1, 0) if fold else (0, 1)
    for candidate_fold in folds:
        candidate = moment.replace(tzinfo=ZoneInfo(zone), fold=candidate_fold)
        if candidate.utcoffset() == moment.utcoffset():
            return candidate
    return moment.astimezone(ZoneInfo(zone))


def _read_pendulum(parts: list[Any], fold: int | None = None) -> pendulum.DateTime:
    return pendulum.instance(_read_datetime(parts, fold), tz=None)


def _write_time(tag: str, value: time) -> Tagged:
    return tagged(tag, value.isoformat(), zone=_zone_name(value.tzinfo), fold=value.fold or None)


def _read_time(text: str, zone: str | None = None, fold: int = 0, *, cls: type[time] = time) -> time:
    read = time.fromisoformat(text)
    time_zone = ZoneInfo(zone) if zone else read.tzinfo
    return cls(read.hour, read.minute, read.second, read.microsecond, time_zone, fold=fold)


def _write_timedelta(value: timedelta, **details: object) -> Tagged:
    exact = timedelta.__add__(timedelta(), value)  # A pendulum Duration splits its fields differently.
    return tagged("timedelta", [exact.days, exact.seconds, exact.microseconds], **details)


def _write_duration(value: pendulum.Duration) -> Tagged:
    parts = [value.years, value.months, value.weeks, value.remaining_days, value.seconds, value.microseconds]
    return _write_timedelta(value, duration=parts)


def _write_interval(value: "pendulum.Interval[Any]") -> Tagged:
    return _write_timedelta(value, interval=[WRITERS[type_name(type(end))](end) for end in (value.start, value.end)])


def _read_timedelta(parts: list[int], duration: list[int] | None = None, interval: list[Any] | None = None) -> object:
    if interval:
        return pendulum.Interval(*interval)
    if duration:
        names = ("years", "months", "weeks", "days", "seconds", "microseconds")
        return pendulum.Duration(**dict(zip(names, duration, strict=True)))
    return timedelta(*parts)


def _write_timestamp(value: Any) -> Tagged:
    return tagged("pandas.Timestamp", value.isoformat(), zone=_zone_name(value.tzinfo), unit=value.unit)


def _read_timestamp(text: str, unit: str, zone: str | None = None) -> object:
    stamp = pkgutil.resolve_name("pandas:Timestamp")(text).as_unit(unit)
    return stamp.tz_convert(zone) if zone else stamp


def _write_pandas_timedelta(value: Any) -> Tagged:
    return tagged("pandas.Timedelta", str(value), count=int(value.to_timedelta64().astype("int64")), unit=value.unit)


def _read_pandas_timedelta(_shown: str, count: int, unit: str) -> object:
    return pkgutil.resolve_name("pandas:Timedelta")(pkgutil.resolve_name("numpy:timedelta64")(count, unit))


def _tagged_frame(write: Callable[[bool], bytes], has_text: bool, **details: object) -> Tagged:
    """Return a data frame as tagged base64. `write(compress)` returns the frame's bytes.

    A frame with text is left uncompressed, so that it can be searched for secrets. A frame that is not marked
    `searchable` is served only to tasks: it was too large to leave uncompressed, or 0.1.0 or Airflow compressed it.
    """
    data, searchable = write(True), not has_text
    if has_text and len(data) <= MAX_SEARCHABLE_FRAME_BYTES:
        plain = write(False)
        if len(plain) <= MAX_SEARCHABLE_FRAME_BYTES:
            data, searchable = plain, True
    return tagged("dataframe", base64.b64encode(data).decode(), searchable=searchable, **details)


def _write_pandas_frame(frame: Any) -> Tagged:
    has_text = any(dtype.kind not in "biufMm" for dtype in (*frame.dtypes, frame.index.dtype))
    try:
        return _tagged_frame(lambda compress: frame.to_parquet(compression="snappy" if compress else None), has_text)
    except ImportError:
        raise UnencodableError("a DataFrame is stored as Parquet, which needs `pip install pyarrow`") from None
    except (ValueError, TypeError, NotImplementedError, OverflowError) as error:
        cause = "; ".join(map(str, error.args))
        raise UnencodableError(
            f"this DataFrame cannot be stored as Parquet ({cause}). Give each column its own name and one plain type"
        ) from None


def _write_polars(frame: Any, layout: str) -> Tagged:
    for name, dtype in frame.schema.items():
        if dtype == pkgutil.resolve_name("polars:Object"):
            raise UnencodableError(f"the polars column {name!r} contains Python objects. Give it a plain type")

    def write(compress: bool) -> bytes:
        # Arrow's IPC format preserves every polars type, and Parquet does not.
        data: bytes = frame.write_ipc(None, compression="lz4" if compress else "uncompressed").getvalue()
        return data

    has_text = not all(dtype.is_numeric() or dtype.is_temporal() for dtype in frame.dtypes)
    return _tagged_frame(write, has_text, polars=layout)


def _read_frame(text: str, polars: str | None = None, **_details: object) -> object:
    data = io.BytesIO(base64.b64decode(text))
    if polars is None:
        return pkgutil.resolve_name("pandas:read_parquet")(data)
    frame = pkgutil.resolve_name("polars:read_ipc")(data)
    return frame.to_series() if polars == "series" else frame


def _read_numpy(item: object, dtype: str) -> object:
    numpy = pkgutil.resolve_name("numpy")
    if numpy.dtype(dtype).kind not in "biufMm":
        raise ValueError(dtype)
    return numpy.array(item, dtype=dtype)[()]


def _read_bytes(text: str, mutable: bool = False) -> object:
    data = base64.b64decode(text)
    return bytearray(data) if mutable else data


#: The encoder for each `type_name`. freezegun's types replace the standard ones in users' tests.
WRITERS: dict[str, Callable[[Any], Tagged]] = {
    "builtins.bytes": lambda value: tagged("bytes", base64.b64encode(value).decode()),
    "builtins.bytearray": lambda value: tagged("bytes", base64.b64encode(value).decode(), mutable=True),
    "builtins.range": lambda value: tagged("range", [value.start, value.stop, value.step]),
    "datetime.datetime": _write_datetime,
    "datetime.date": lambda value: tagged("date", value.isoformat()),
    "datetime.time": lambda value: _write_time("time", value),
    "datetime.timedelta": _write_timedelta,
    "freezegun.FakeDatetime": _write_datetime,
    "freezegun.FakeDate": lambda value: tagged("date", value.isoformat()),
    "zoneinfo.ZoneInfo": lambda value: tagged("zone", value.key),
    "pendulum.Timezone": lambda value: tagged("pendulum.Timezone", value.name),
    "pendulum.FixedTimezone": lambda value: tagged("pendulum.FixedTimezone", value.offset, name=value.name),
    "pendulum.DateTime": _write_pendulum,
    "pendulum.Date": lambda value: tagged("pendulum.Date", value.isoformat()),
    "pendulum.Time": lambda value: _write_time("pendulum.Time", value),
    "pendulum.Duration": _write_duration,
    "pendulum.AbsoluteDuration": _write_duration,
    "pendulum.Interval": _write_interval,
    "decimal.Decimal": lambda value: tagged("decimal", str(value)),
    "uuid.UUID": lambda value: tagged("uuid", str(value)),
    "pathlib.PosixPath": lambda value: tagged("path", str(value)),
    "pathlib.PurePosixPath": lambda value: tagged("PurePosixPath", str(value)),
    "pathlib.PureWindowsPath": lambda value: tagged("PureWindowsPath", str(value)),
    "pandas.Timestamp": _write_timestamp,
    "pandas.Timedelta": _write_pandas_timedelta,
    "pandas.NaTType": lambda _: tagged("pandas.NaT", None),
    "pandas.NAType": lambda _: tagged("pandas.NA", None),
    "pandas.DataFrame": _write_pandas_frame,
    "polars.DataFrame": lambda frame: _write_polars(frame, "frame"),
    "polars.Series": lambda series: _write_polars(series.to_frame(), "series"),
}

#: The decoder for each tag. It takes the value, and the details as keyword arguments.
READERS: dict[str, Callable[..., object]] = {
    "bytes": _read_bytes,
    "range": lambda parts: range(*parts),
    "datetime": _read_datetime,
    "date": date.fromisoformat,
    "time": _read_time,
    "timedelta": _read_timedelta,
    "zone": ZoneInfo,
    "pendulum": _read_pendulum,
    "pendulum.Timezone": pendulum.Timezone,
    "pendulum.FixedTimezone": pendulum.FixedTimezone,
    "pendulum.Date": pendulum.Date.fromisoformat,
    "pendulum.Time": lambda text, **details: _read_time(text, **details, cls=pendulum.Time),
    "decimal": Decimal,
    "uuid": UUID,
    "path": Path,
    "PurePosixPath": PurePosixPath,
    "PureWindowsPath": PureWindowsPath,
    "numpy": _read_numpy,
    "pandas.Timestamp": _read_timestamp,
    "pandas.Timedelta": _read_pandas_timedelta,
    "pandas.NaT": lambda _: pkgutil.resolve_name("pandas:NaT"),
    "pandas.NA": lambda _: pkgutil.resolve_name("pandas:NA"),
    "dataframe": _read_frame,
}
