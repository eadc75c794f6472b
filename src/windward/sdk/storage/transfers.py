"""Copies and moves files, within a store or between two."""

from __future__ import annotations

import contextlib
import glob
import posixpath
import shutil
from typing import TYPE_CHECKING, Any, NamedTuple

from windward.sdk.storage.options import CLOUDS
from windward.sdk.storage.stores import LOCAL

if TYPE_CHECKING:
    from windward.sdk.storage.path import ObjectStoragePath


class Plan(NamedTuple):
    """Where each thing goes, by the names that the two filesystems use."""

    files: dict[str, str]
    folders: dict[str, str]


def copy(source: ObjectStoragePath, target: ObjectStoragePath, recursive: bool, **options: Any) -> None:
    _carry_out(_plan(source, target, recursive), source, target, options)


def move(source: ObjectStoragePath, target: ObjectStoragePath, recursive: bool, **options: Any) -> None:
    if source.protocol in LOCAL and target.protocol in LOCAL and source.exists() and not options:
        _check_apart(source, target, landing := _landing(source, target))
        source.fs.mv(source.path, landing)
        return
    plan = _plan(source, target, recursive)
    _carry_out(plan, source, target, options)
    # By exact name: fsspec's rm() would take a name such as a[1].csv for a pattern, and delete a1.csv.
    for name in plan.files:
        source.fs.rm_file(name)
    if source.protocol not in CLOUDS:
        for name in sorted(plan.folders, reverse=True):
            with contextlib.suppress(FileNotFoundError):  # Some stores drop a folder with its last file.
                source.fs.rmdir(name)


def _together(source: ObjectStoragePath, target: ObjectStoragePath) -> bool:
    return source.samestore(target) or (source.protocol in LOCAL and target.protocol in LOCAL)


def _name(path: ObjectStoragePath) -> str:
    return str(path.fs._strip_protocol(path.path)).rstrip("/")


def _landing(source: ObjectStoragePath, target: ObjectStoragePath) -> str:
    """As with cp, what is copied to a folder that exists goes inside it."""
    return _name(target / source.name if target.is_dir() else target)


def _check_apart(source: ObjectStoragePath, target: ObjectStoragePath, landing: str) -> None:
    # Whatever their options, or a move between two spellings of one file would delete it.
    alike = (source.protocol, source.conn_id) == (target.protocol, target.conn_id)
    if (alike or _together(source, target)) and f"{landing}/".startswith(f"{_name(source)}/"):
        raise shutil.SameFileError(f"{source} cannot be copied or moved onto itself, or into itself.")


def _plan(source: ObjectStoragePath, target: ObjectStoragePath, recursive: bool) -> Plan:
    plan = Plan({}, {})
    if source.exists():
        _add(plan, source, target, _landing(source, target), recursive)
    elif glob.has_magic(source.path) and (matches := source.fs.glob(source.path)):
        target.fs.makedirs(_name(target), exist_ok=True)
        for match in map(source.with_segments, matches):
            if recursive or not match.is_dir():
                _add(plan, match, target, _name(target / match.name), recursive)
    else:
        raise FileNotFoundError(f"There is nothing at {source} to copy or move.")
    if len(set(plan.files.values())) < len(plan.files):
        raise FileExistsError(f"{source} matches several files of one name, and {target} can hold only one of them.")
    return plan


def _add(plan: Plan, source: ObjectStoragePath, target: ObjectStoragePath, landing: str, recursive: bool) -> None:
    _check_apart(source, target, landing)
    root = _name(source)
    if not source.is_dir():
        plan.files[root] = landing
        return
    if not (_together(source, target) or source.protocol in LOCAL or target.protocol in LOCAL):
        # Between two remote stores, Airflow puts each file under its whole key, and needs no `recursive`.
        landing = _name(target / source.key)
    elif not recursive:
        raise IsADirectoryError(f"{source} is a folder. Pass recursive=True to take all that it holds.")
    plan.folders[root] = landing
    for name, info in source.fs.find(root, withdirs=True, detail=True).items():
        if inside := name.removeprefix(root).strip("/"):
            is_folder = info["type"] == "directory" or name.endswith("/")
            (plan.folders if is_folder else plan.files)[name] = posixpath.join(landing, inside)


def _carry_out(plan: Plan, source: ObjectStoragePath, target: ObjectStoragePath, options: dict[str, Any]) -> None:
    if target.protocol not in CLOUDS:
        for folder in sorted(plan.folders.values()):
            target.fs.makedirs(folder, exist_ok=True)
    if not plan.files:
        return
    # Given two lists, fsspec expands no patterns, and the cloud filesystems work on several files at once.
    lists = list(plan.files), list(plan.files.values())
    if _together(source, target):
        source.fs.copy(*lists, **options)
    elif source.protocol in LOCAL:
        target.fs.put(*lists, **options)
    elif target.protocol in LOCAL:
        source.fs.get(*lists, **options)
    else:
        for old, new in plan.files.items():
            with source.fs.open(old, "rb") as reader, target.fs.open(new, "wb", **options) as writer:
                shutil.copyfileobj(reader, writer, 1 << 20)
