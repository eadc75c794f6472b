"""The small functions that only providers import from Airflow's core."""

import contextlib
import getpass
import hashlib
import os
import pkgutil
import re
import secrets
import string
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from windward.sdk.exceptions import AirflowException
from windward.sdk.importing import import_string

getuser = getpass.getuser


def md5(data: bytes = b"", /) -> "hashlib._Hash":
    return hashlib.md5(data, usedforsecurity=False)


def to_boolean(astring: str | None) -> bool:
    return (astring or "").strip().lower() in ("1", "t", "true", "y", "yes", "on")


def get_random_string(length: int = 8, choices: str = string.ascii_letters + string.digits) -> str:
    return "".join(secrets.choice(choices) for _ in range(length))


def convert_camel_to_snake(camel_str: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", camel_str).lower()


def validate_key(k: str, max_length: int = 250) -> None:
    if not isinstance(k, str):
        raise TypeError(f"{k!r} is not text.")
    if len(k) > max_length or not re.fullmatch(r"[\w.-]+", k):
        raise AirflowException(f"{k!r} is no valid name. Use up to {max_length} letters, digits, `.`, `-` and `_`.")


def is_valid_dotpath(path: object) -> bool:
    return isinstance(path, str) and all(map(str.isidentifier, path.split(".")))


def iter_namespace(ns: ModuleType) -> Iterator[pkgutil.ModuleInfo]:
    return pkgutil.iter_modules(ns.__path__, f"{ns.__name__}.")


@contextlib.contextmanager
def patch_environ(new_env_variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in new_env_variables if name in os.environ}
    os.environ.update(new_env_variables)
    try:
        yield
    finally:
        for name in new_env_variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def add_deprecated_classes(module_imports: Mapping[str, Mapping[str, str]], package: str, **_: Any) -> None:
    """Have former modules of `package` hand on names, each from its dotted path. `*` names a whole module."""
    for name, paths in module_imports.items():
        path = package if name == package else f"{package}.{name}"
        vars(sys.modules.setdefault(path, ModuleType(path)))["__getattr__"] = _handing_on(path, paths)


def _handing_on(module: str, paths: Mapping[str, str]) -> Callable[[str], Any]:
    def find(name: str) -> Any:
        if name in paths:
            return import_string(paths[name])
        if "*" in paths and not name.startswith("__"):
            return import_string(f"{paths['*']}.{name}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find
