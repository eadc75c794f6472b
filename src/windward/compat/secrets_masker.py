"""Airflow's interface for masking secrets, which packages call and subclass."""

import functools
from collections.abc import Mapping
from enum import Enum
from typing import Any

from windward.sdk import logs
from windward.secrets.masking import MASK

Redactable = Redacted = Any

_MAX_DEPTH = 100


class SecretsMasker:
    """Masks the task's secrets in values. The supervisor knows the secrets, so all instances share them."""

    #: A subclass copies these from another masker. They stay empty.
    patterns: frozenset[str] = frozenset()
    replacer = None

    def add_mask(self, secret: object, name: str | None = None) -> None:
        logs.mask_secret(secret, name)

    def should_hide_value_for_key(self, name: object) -> bool:
        return isinstance(name, str) and logs.is_sensitive(name)

    def redact(self, item: Any, name: str | None = None, max_depth: int | None = None, **_: Any) -> Any:
        """Return a copy of a value with known secrets, and values under sensitive names, masked."""
        return self._redact(item, name, 0, max_depth or _MAX_DEPTH)

    def _redact(self, item: Any, name: str | None, depth: int, max_depth: int, **_: Any) -> Any:
        """Mask one level of a value. A subclass overrides this to look inside its own classes."""
        if self.should_hide_value_for_key(name) or depth > max_depth:
            return self._redact_all(item, depth, max_depth)
        match item:
            case Enum():
                return self._redact(item.value, name, depth, max_depth)
            case str():
                return logs.redact(item) if item else item
            case Mapping():
                return {key: self._redact(value, str(key), depth + 1, max_depth) for key, value in item.items()}
            case list() | tuple() | set():
                masked = [self._redact(value, None, depth + 1, max_depth) for value in item]
                return masked if isinstance(item, list) else tuple(masked)
        return item

    def _redact_all(self, item: Any, depth: int, max_depth: int = _MAX_DEPTH, **_: Any) -> Any:
        return item if item is None or isinstance(item, bool) else MASK


@functools.cache
def shared_masker() -> SecretsMasker:
    return SecretsMasker()


def redact(value: Any, name: str | None = None, max_depth: int | None = None) -> Any:
    """Return a copy of a value with known secrets, and values under sensitive names, masked."""
    return shared_masker().redact(value, name, max_depth)
