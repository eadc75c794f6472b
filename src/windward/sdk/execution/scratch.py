"""The `scratch` of the context: a folder for the run, which is created on first use."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from windward.model.errors import WindwardError
from windward.protocol.task_api import ClaimScratch
from windward.sdk import runtime

if TYPE_CHECKING:
    from windward.sdk.storage import ObjectStoragePath

SCRATCH_KEY = "scratch"


class Scratch(os.PathLike[str]):
    """A proxy for the folder's `pathlib.Path`, or its `ObjectStoragePath` if `[storage] scratch_path` is a URL."""

    def __init__(self, dag_id: str, run_id: str) -> None:
        self._claim = ClaimScratch(dag_id, run_id)

    @functools.cached_property
    def _folder(self) -> Path | ObjectStoragePath:
        location = runtime.ask(self._claim)
        try:
            folder = _to_path(location)
            if isinstance(folder, Path):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            elif not folder.fs.async_impl:  # Object stores have no folders, and would create a misspelt bucket.
                folder.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError, ImportError) as error:
            cause = str(error).rstrip(".")
            raise WindwardError(f"The scratch folder cannot be made: {cause}. Check [storage] scratch_path.") from None
        return folder

    def __truediv__(self, name: str | os.PathLike[str]) -> Path | ObjectStoragePath:
        return self._folder / name

    def __getattr__(self, name: str) -> Any:
        # Rendering and pickling probe every value for attributes, which must not make the folder.
        if name.startswith("_") or not (hasattr(Path, name) or hasattr(_object_storage_path(), name)):
            raise AttributeError(f"scratch is a path, and has no attribute {name!r}.")
        return getattr(self._folder, name)

    def __fspath__(self) -> str:
        return str(self._folder)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"<scratch of run {self._claim.run_id}>"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Scratch):
            return self._claim == other._claim
        return isinstance(other, os.PathLike) and self._folder == other

    def __hash__(self) -> int:
        return hash(self._folder)

    def __deepcopy__(self, memo: object) -> Scratch:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._folder.__reduce__()

    def serialize(self) -> str:
        return str(self)

    @staticmethod
    def deserialize(data: str, version: int) -> Path | ObjectStoragePath:
        return _to_path(data)


def _to_path(location: str) -> Path | ObjectStoragePath:
    return _object_storage_path()(location) if "://" in location else Path(location)


def _object_storage_path() -> type[ObjectStoragePath]:
    from windward.sdk.storage import ObjectStoragePath  # Slow to import.

    return ObjectStoragePath
