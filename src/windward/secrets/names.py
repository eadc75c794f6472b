"""Decide from a value and its name whether the value is a secret."""

import functools
import re
import string

_SENSITIVE_WORDS = (
    *("access key", "access token", "api key", "authorization", "connection string", "keyfile dict", "passphrase"),
    *("passwd", "password", "private key", "pwd", "secret", "service account", "token", "webhook"),
)
#: A name that ends in one of these, such as `token_type`, names a setting that goes with a secret and not the secret.
_SETTING_SUFFIXES = frozenset(
    {
        *("algorithm", "budget", "count", "days", "disabled", "enabled", "expires", "expiry", "format", "hours"),
        *("interval", "length", "lifetime", "limit", "method", "minutes", "mode", "name", "region", "required"),
        *("retries", "scope", "scopes", "seconds", "size", "timeout", "ttl", "type", "version"),
    }
)
#: A number under a name that starts with one of these, such as `max_token`, is a quantity or a flag.
_QUANTITY_PREFIXES = frozenset({"enable", "max", "min", "num", "total", "use"})
_FLAGS = frozenset({"true", "false", "yes", "no", "on", "off", "enabled", "disabled", "none", "null"})
#: A string of at least this many digits may be a credential, as under `api_key_prod`.
_MIN_CODE_DIGITS = 6

#: A date or a time in ISO 8601.
DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:[\d:.]+(?:Z|[-+][\d:]+)?)?")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_A-Za-z]+")
_SEPARATORS = (string.punctuation + string.whitespace).encode()
_ANY_SEPARATORS = r"[\W_]*"


class SensitiveNames:
    """The names that mark a secret. They match in any case and with any separators: `X-API-Key`, `apiKey`."""

    def __init__(self, extra_names: str) -> None:
        words = [word for word in (*_SENSITIVE_WORDS, *extra_names.lower().split(",")) if _without_separators(word)]
        self._plain_words = tuple(map(_without_separators, words))
        self._pattern = re.compile("|".join(map(_pattern_for, words)))

    def may_be_in(self, text: str) -> bool:
        """Return False if no sensitive name can be in the text. This is quick for text of any size."""
        plain = _without_separators(text)
        return any(word in plain for word in self._plain_words)

    def match(self, name: object) -> bool:
        """Return whether a name contains a sensitive word."""
        return self.may_be_in(str(name)) and bool(self._pattern.search(str(name).lower()))

    def match_end(self, name: object) -> bool:
        """Return whether the name ends in a sensitive word, as `smtp_password` does and `secrets_backend` does not."""
        return _without_separators(str(name)).endswith(self._plain_words)

    def is_secret(self, value: object, name: object) -> bool:
        """Return whether a single value that is under a sensitive name, at any depth, is a secret.

        `name` is the nearest name above it. Flags, quantities, dates and settings are not secrets.
        """
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            return False
        text = str(value)
        if not text or text.strip().lower() in _FLAGS:
            return False
        words = [word.lower() for word in _WORD.findall(str(name))] or [""]
        ends_in_sensitive_word = self.match_end(name)
        if (words[-1] in _SETTING_SUFFIXES or DATE.fullmatch(text)) and not ends_in_sensitive_word:
            return False
        if isinstance(value, str) and not _NUMBER.fullmatch(text.strip()):
            return True
        if words[0] in _QUANTITY_PREFIXES:
            return False
        may_be_a_code = isinstance(value, str) and len(text) >= _MIN_CODE_DIGITS and words[-1] != "tokens"
        return ends_in_sensitive_word or may_be_a_code


@functools.cache
def sensitive_names(extra_names: str = "") -> SensitiveNames:
    """Return the built-in sensitive names plus `extra_names`, the text of `[core] sensitive_var_conn_names`."""
    return SensitiveNames(extra_names)


def _without_separators(text: str) -> bytes:
    return text.lower().encode(errors="replace").translate(None, _SEPARATORS)


def _pattern_for(word: str) -> str:
    """Return a regex for a word. With extra separators inside, it must be a whole word: `to_kenya` has no `token`."""
    parts = re.findall(r"[^\W_]+", word) or [word]
    anywhere = _ANY_SEPARATORS.join(map(re.escape, parts))
    split_up = _ANY_SEPARATORS.join(map(re.escape, "".join(parts)))
    return rf"{anywhere}|(?<![^\W_]){split_up}s?(?![^\W_])"
