"""Edits windward.cfg line by line, so that the user's comments and order stay."""

import configparser
import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from windward.model.errors import WindwardError

_HEADING = re.compile(r"\s*\[(.+)\]")


class SettingsFile:
    def __init__(self, path: Path) -> None:
        self._original = path.read_text("utf-8-sig") if path.exists() else ""
        self._lines = self._original.removesuffix("\n").split("\n") if self._original else []
        self._parser = configparser.ConfigParser(interpolation=None)
        self._parser.read_string(self._original)

    @property
    def text(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)

    @property
    def content(self) -> bytes | None:
        """None if nothing has changed."""
        return None if self.text.strip() == self._original.strip() else self.text.encode()

    def get(self, section: str, key: str) -> str | None:
        """As it was before any edit."""
        return self._parser.get(section, key, fallback="") or None

    def set(self, section: str, key: str, text: str | None) -> None:
        start, end, indent = self._place(section, key)
        value = (text or "").replace("\n", f"\n{indent}    ")
        self._lines[start:end] = f"{indent}{key} = {value}".split("\n") if text else []

    def _place(self, section: str, key: str) -> tuple[int, int, str]:
        """The lines that the key has, or else the end of its section, and how far they are indented."""
        entries = list(self._entries())
        own = [each for each in entries if each[0] == section]
        if not own:
            self._lines += [""] * bool(self._lines) + [f"[{section}]"]
            return len(self._lines), len(self._lines), ""
        _, name, start, end = next((each for each in own if each[1] == key), own[-1])
        indent = self._lines[start][: -len(self._lines[start].lstrip())]
        return start if name == key else end, end, indent

    def _entries(self) -> list[tuple[str, str | None, int, int]]:
        """Each heading and each key: its section, its name if it is a key, and its lines."""
        entries: list[tuple[str, str | None, int, int]] = []
        section, depth = "", 0
        for at, line in enumerate(self._lines):
            if not (bare := line.lstrip()) or bare.startswith(("#", ";")):
                continue
            if entries and entries[-1][1] and len(line) - len(bare) > depth:
                entries[-1] = *entries[-1][:3], at + 1
                continue
            depth, heading = len(line) - len(bare), _HEADING.match(line)
            section = heading[1] if heading else section
            entries.append((section, None if heading else re.split("[=:]", bare)[0].strip().lower(), at, at + 1))
        return entries


@contextlib.contextmanager
def replaced(path: Path, content: bytes | None) -> Iterator[None]:
    """The file has that content from the start of the block, and is put back if the block fails."""
    if content is None:
        yield
        return
    path = path.resolve()
    before = path.read_bytes() if path.exists() else None
    try:
        _write(path, content)
    except OSError as error:
        raise WindwardError(f"{path} cannot be written: {error.strerror}. Nothing was imported.") from None
    try:
        yield
    except BaseException:
        path.unlink() if before is None else _write(path, before)
        raise


def _write(path: Path, content: bytes) -> None:
    """For its owner alone, since it may now hold a password."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
