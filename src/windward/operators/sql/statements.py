"""The text of statements. Values never pass through here: they travel as parameters."""

import re
from collections.abc import Callable, Iterable
from typing import Any

_WORD = re.compile(r"[^\W\d][\w$]*")
_QUOTED = re.compile(r'"(?:[^"]|"")+"|`(?:[^`]|``)+`|\[[^\]]+\]')
#: Comments that a database acts on: optimizer hints, and MySQL's and MariaDB's conditional code.
_DIRECTIVES = ("/*+", "/*!", "/*M!")


def split_script(script: str, strip_semicolon: bool = False) -> list[str]:
    """Its statements, less the comments around them."""
    # Only the splitter: sqlparse's formatter is slow on a long script, and gives up on a very long one.
    from sqlparse.engine import FilterStack

    found = []
    for statement in FilterStack().run(script):  # type: ignore[no-untyped-call]
        tokens = statement.tokens
        code = [index for index, token in enumerate(tokens) if _is_code(token)]
        if code:
            ending = ";" if not strip_semicolon and any(each.value == ";" for each in tokens[code[-1] :]) else ""
            found.append("".join(each.value for each in tokens[code[0] : code[-1] + 1]) + ending)
    return found


def _is_code(token: Any) -> bool:
    if token.ttype[:1] == ("Comment",):
        return bool(token.value.startswith(_DIRECTIVES))
    return not token.is_whitespace and token.value != ";"


def quoted(name: str, pattern: str = '"{}"') -> str:
    return name if _QUOTED.fullmatch(name) else pattern.format(name.replace(pattern[-1], pattern[-1] * 2))


def is_word(name: str) -> bool:
    return bool(_WORD.fullmatch(name))


def column_list(names: str | Iterable[str] | None) -> list[str]:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names or ())


def columns_sql(names: Iterable[str], quote: Callable[[str], str], placeholder: str) -> list[str]:
    """Quoted, and safe from a driver that reads every % as the start of a placeholder."""
    return [quote(name).replace("%", "%%") if placeholder == "%s" else quote(name) for name in names]
