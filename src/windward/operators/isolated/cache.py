"""Keeps virtual environments for later tasks.

An environment cannot be moved, so each attempt builds in a folder of its own, and a link to it marks it as finished.
"""

import fcntl
import logging
import os
import shutil
import sys
import uuid
from pathlib import Path

from windward.model.ids import digest
from windward.operators.isolated.indexes import without_logins
from windward.operators.isolated.installers import Recipe, build, python_in
from windward.sdk.exceptions import AirflowException

log = logging.getLogger("airflow.task")


def cached(recipe: Recipe, cache: Path, scratch: Path) -> Path:
    """The environment for `recipe`. Of the tasks that want it at once, one builds it and the others wait."""
    link = cache / f"venv-{_key(recipe)}"
    if not python_in(link).exists():
        try:
            cache.mkdir(parents=True, exist_ok=True)
            lock = link.with_suffix(".lock").open("a")
        except OSError as error:
            raise AirflowException(
                f"venv_cache_path {str(cache)!r} cannot be written: {error.strerror}. Choose another folder."
            ) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another task, which is building %s", link)
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not python_in(link).exists():
                _build_behind(link, recipe, scratch)
    log.info("Using the cached environment %s", link)
    return link.resolve()


def _key(recipe: Recipe) -> str:
    """A new password for an index changes nothing that is installed."""
    return digest(without_logins(" ".join(map(repr, (*recipe, sys.prefix, sys.version)))))[:16]


def _build_behind(link: Path, recipe: Recipe, scratch: Path) -> None:
    link.unlink(missing_ok=True)
    for abandoned in link.parent.glob(f"{link.name}-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    folder = link.with_name(f"{link.name}-{uuid.uuid4().hex[:8]}")
    try:
        build(recipe, folder, scratch)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    os.symlink(folder.name, link)
