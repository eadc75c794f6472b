"""The `macros` namespace of templates."""

import importlib
import json
import random as _random
import time
import uuid
from datetime import datetime, timedelta

import dateutil.parser
import dateutil.relativedelta
import dateutil.tz
import pendulum

from windward.sdk import plugins

__all__ = [
    "datetime",
    "datetime_diff_for_humans",
    "dateutil",
    "ds_add",
    "ds_format",
    "ds_format_locale",
    "json",
    "random",
    "time",
    "timedelta",
    "uuid",
]

random = _random.random


def ds_add(ds: str, days: int) -> str:
    """Add days to a date string: `ds_add("2024-03-01", -1)` is "2024-02-29"."""
    return (datetime.strptime(str(ds), "%Y-%m-%d") + timedelta(days=days)).strftime("%Y-%m-%d") if days else str(ds)


def ds_format(ds: str, input_format: str, output_format: str) -> str:
    """Convert a date string from one `strftime` format to another."""
    return datetime.strptime(str(ds), input_format).strftime(output_format)


def ds_format_locale(ds: str, input_format: str, output_format: str, locale: str | None = None) -> str:
    """Convert a date string to a localized Unicode date pattern, such as "EEEE d MMMM"."""
    import babel.dates  # Slow to import, and rarely used.

    moment = datetime.strptime(str(ds), input_format)
    return babel.dates.format_datetime(moment, output_format, locale=locale or "en_US")


def datetime_diff_for_humans(dt: datetime, since: datetime | None = None) -> str:
    """Describe the time between `dt` and `since`, or now, in words such as "2 hours ago"."""
    return pendulum.instance(dt).diff_for_humans(pendulum.instance(since) if since else None)


def __getattr__(name: str) -> object:
    """Return `macros.yaml`, which is slow to import, or a plugin's macros, for `macros.my_plugin.my_macro`."""
    if name == "yaml":
        return importlib.import_module("yaml")
    macros = None if name.startswith("_") else plugins.plugin_macros(name)
    if macros is None:
        raise AttributeError(f"There is no macro or plugin {name!r}.")
    return macros
