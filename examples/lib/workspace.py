"""The folder in which the examples keep their files."""

import os
from pathlib import Path


def path(name: str) -> Path:
    folder = Path(os.environ.get("WINDWARD_HOME", "~/windward")).expanduser() / "examples"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name
