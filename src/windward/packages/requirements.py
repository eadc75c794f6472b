"""Read requirements and constraints in pip's file format."""

import argparse
import codecs
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn
from urllib.parse import urljoin, urlsplit
from urllib.request import url2pathname

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from windward.model.errors import WindwardError

COMMAND_LINE = "the command line"
DOWNLOAD_TIMEOUT = 60

_COMMENT = re.compile(r"(^|\s)#.*")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_FIRST_OPTION = re.compile(r"(^|\s)(?=--?[A-Za-z])")
_ARCHIVES = (".whl", ".zip", ".tar.gz", ".tar.bz2", ".tgz")
#: Options that apply to the whole installation, with their short forms.
_VALUE_OPTIONS = {
    "--index-url": ["-i"],
    "--extra-index-url": [],
    "--find-links": ["-f"],
    "--trusted-host": [],
    "--no-binary": [],
    "--only-binary": [],
    "--use-feature": [],
}
_FLAGS = ("--no-index", "--pre", "--prefer-binary", "--require-hashes")


@dataclass(frozen=True)
class Entry:
    """One requirement or constraint."""

    #: As an installer reads it, without its hashes and options.
    text: str
    #: The file that has it, or else who needs it.
    source: str
    line: int | None = None
    #: None for a path or a URL that does not name its package.
    requirement: Requirement | None = None
    hashes: tuple[str, ...] = ()
    config_settings: tuple[str, ...] = ()

    @classmethod
    def of(cls, requirement: Requirement | str, source: str, line: int | None = None) -> "Entry":
        return cls(str(requirement), source, line, Requirement(str(requirement)))

    @property
    def name(self) -> str:
        """The normalized name of the package, or empty text if it is not known."""
        return canonicalize_name(self.requirement.name) if self.requirement else ""

    @property
    def specifier(self) -> SpecifierSet:
        return self.requirement.specifier if self.requirement else SpecifierSet()

    @property
    def place(self) -> str:
        return _place(self.source, self.line)

    def __str__(self) -> str:
        return f"{hide_logins(self.text)} ({self.place})"


@dataclass
class Requirements:
    """What to install: the entries and options of some files and of the command line."""

    wanted: list[Entry] = field(default_factory=list)
    constraints: list[Entry] = field(default_factory=list)
    #: Pairs such as `("--index-url", URL)`. A flag has empty text as its value.
    options: list[tuple[str, str]] = field(default_factory=list)

    def add_package(self, text: str) -> None:
        """Add a requirement, a path or a URL that was given on the command line."""
        self.wanted.append(_parse_entry(text.strip(), COMMAND_LINE, None))

    def add_editable(self, path: str) -> None:
        """Add a project that was given on the command line, to be installed in editable mode."""
        self.wanted.append(_editable_entry(path, COMMAND_LINE, None))

    def add_file(self, location: str, *, is_constraints: bool = False) -> None:
        """Add a file or a URL, and those that it refers to."""
        self._read_file(location, is_constraints, ())

    def _read_file(self, location: str, is_constraints: bool, parents: tuple[str, ...], error_prefix: str = "") -> None:
        identity = location if _is_url(location) else os.path.realpath(location)
        if identity in parents:
            raise WindwardError(f"{error_prefix}{hide_logins(location)} includes itself. Remove this line.")
        source = hide_logins(location)
        for number, line in _logical_lines(_read_text(location, error_prefix)):
            place = f"{_place(source, number)}: "
            text, options = _split_options(_expand_variables(line, place), place)
            entries = self.constraints if is_constraints else self.wanted
            if text:
                hashes, settings = tuple(options.hash), tuple(options.config_settings)
                entry = _parse_entry(text, source, number)
                entries.append(Entry(entry.text, source, number, entry.requirement, hashes, settings))
            entries += [_editable_entry(path, source, number) for path in options.editable]
            for nested in options.requirement:
                self._read_file(_resolve_location(location, nested), is_constraints, (*parents, identity), place)
            for nested in options.constraint:
                self._read_file(_resolve_location(location, nested), True, (*parents, identity), place)
            self._add_options(vars(options), location)

    def _add_options(self, given: dict[str, list[str]], location: str) -> None:
        for name in (*_VALUE_OPTIONS, *_FLAGS):
            for value in given[name]:
                if name == "--find-links" and os.path.exists(_resolve_location(location, value)):
                    value = os.path.abspath(_resolve_location(location, value))
                self.options.append((name, value))


def hide_logins(text: str) -> str:
    """Return a text without the user names and passwords of its URLs."""
    return _LOGIN.sub("***@", text)


class _OptionParser(argparse.ArgumentParser):
    """Parses the options of one line, and raises ValueError for one that is wrong."""

    def __init__(self) -> None:
        super().__init__(add_help=False)
        self.add_argument("-r", "--requirement", "--requirements", action="append", default=[])
        self.add_argument("-c", "--constraint", "--constraints", action="append", default=[])
        self.add_argument("-e", "--editable", action="append", default=[])
        self.add_argument("-C", "--config-settings", action="append", default=[])
        self.add_argument("--hash", action="append", default=[])
        for name, short in _VALUE_OPTIONS.items():
            self.add_argument(name, *short, dest=name, metavar="VALUE", action="append", default=[])
        for name in _FLAGS:
            self.add_argument(name, dest=name, action="append_const", const="", default=[])

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


_OPTION_PARSER = _OptionParser()


def _place(source: str, line: int | None) -> str:
    return f"{source}, line {line}" if line else source


def _is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def _resolve_location(location: str, other: str) -> str:
    """Return the location of a file that the file at `location` refers to."""
    if _is_url(location):
        return urljoin(location, other)
    return other if "://" in other else os.path.join(os.path.dirname(location), other)


def _read_text(location: str, error_prefix: str) -> str:
    shown = f"{error_prefix}{hide_logins(location)}"
    try:
        content = _download(location) if _is_url(location) else _local_path(location).read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Text in another encoding is harmless in a comment, and makes any other line invalid.
        return content.decode("utf-16") if is_utf16 else content.decode("utf-8-sig", "replace")
    except OSError as error:
        fix = "Check the URL, or download the file and give its path" if _is_url(location) else "Check the path"
        raise WindwardError(f"{shown} cannot be read: {hide_logins(str(error.strerror or error))}. {fix}.") from None
    except UnicodeDecodeError:
        raise WindwardError(f"{shown} is not valid UTF-16. Save it as UTF-8.") from None


def _local_path(location: str) -> Path:
    return Path(url2pathname(urlsplit(location).path) if location.startswith("file:") else location)


def _download(url: str) -> bytes:
    import requests

    response = requests.get(url, timeout=DOWNLOAD_TIMEOUT)
    response.raise_for_status()
    return response.content


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is not empty with its number, joined with its continuations and without its comment."""
    start = 1
    parts: list[str] = []
    for number, line in enumerate([*text.splitlines(), ""], 1):
        if not parts:
            start = number
        # A file that was made by joining files can have a byte order mark on any line.
        line = _COMMENT.sub("", line.removeprefix("\ufeff").replace("\xa0", " ")).rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if joined := "".join(parts).strip():
                yield start, joined
            parts = []


def _expand_variables(line: str, place: str) -> str:
    for name in _VARIABLE.findall(line):
        if name not in os.environ:
            raise WindwardError(f"{place}the environment variable {name} is not set. Set it, or write its value.")
    return _VARIABLE.sub(lambda found: os.environ[found[1]], line)


def _split_options(line: str, place: str) -> tuple[str, argparse.Namespace]:
    """Return the requirement that a line starts with, if any, and the options that follow it."""
    first = _FIRST_OPTION.search(line)
    end = first.start() if first else len(line)
    try:
        return line[:end].strip(), _OPTION_PARSER.parse_args(shlex.split(line[end:]))
    except ValueError as error:
        raise WindwardError(f"{place}{hide_logins(str(error))}. Use the options of a pip requirements file.") from None


def _parse_entry(text: str, source: str, line: int | None) -> Entry:
    is_archive = text.partition("[")[0].endswith(_ARCHIVES) and "@" not in text
    if not is_archive:
        try:
            return Entry.of(text, source, line)
        except InvalidRequirement:
            pass
    if is_archive or text.startswith(".") or re.match(r"[^\s=<>;]*/", text):
        return Entry(text, source, line)
    fix = "Save the file as UTF-8" if {"\0", "\ufffd"} & set(text) else "Write it as in pandas or pandas==2.2.3"
    raise WindwardError(f"{_place(source, line)}: {hide_logins(text)[:200]!r} is not a requirement. {fix}.")


def _editable_entry(path: str, source: str, line: int | None) -> Entry:
    if " " in path and "://" not in path:  # pip and uv quote differently, but both read a URL.
        folder, bracket, extras = path.partition("[")
        path = Path(folder).absolute().as_uri() + bracket + extras
    return Entry(f"-e {path}", source, line)
