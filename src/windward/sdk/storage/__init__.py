"""Files in object stores and on disk, behind one pathlib-like interface."""

from windward.sdk.storage.path import ObjectStoragePath, StatResult
from windward.sdk.storage.stores import ObjectStore, attach, get_fs, has_fs

__all__ = ["ObjectStoragePath", "ObjectStore", "StatResult", "attach", "get_fs", "has_fs"]
