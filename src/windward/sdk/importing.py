"""Objects that a setting or a provider names by a dotted path."""

import pkgutil
from typing import Any


def import_string(dotted_path: str) -> Any:
    try:
        return pkgutil.resolve_name(":".join(dotted_path.rsplit(".", 1)))
    except (AttributeError, ValueError) as error:
        raise ImportError(f"{dotted_path!r} cannot be imported: {error}") from None
