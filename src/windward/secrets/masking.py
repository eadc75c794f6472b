"""Which values are secret, and how they are hidden."""

import base64
import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from windward.model.connections import ConnectionSpec, extra_of, parse_connection
from windward.model.errors import WindwardError

MASK = "***"
#: Hiding something shorter would garble logs, and show the secret by where it strikes.
MIN_LENGTH = 4

_SENSITIVE = (
    *("access_key", "access_token", "api_key", "apikey", "authorization", "connection_string", "keyfile_dict"),
    *("passphrase", "passwd", "password", "private_key", "secret", "service_account", "token", "webhook"),
)
_BYTES = re.compile(rb'"__type__":"bytes","value":"((?:[A-Za-z0-9+/]{4})*+(?:[A-Za-z0-9+/=]{4})?)"')


class Masker:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        #: Each form, and the secret that it is a form of.
        self._known: dict[str, str] = {}
        self._longest_first: list[str] = []
        self.add(secrets)

    @property
    def longest(self) -> int:
        """How much of a stream to hold back so that no secret is cut in two."""
        return len(self._longest_first[0]) if self._longest_first else 0

    def add(self, secrets: Iterable[str]) -> None:
        forms = {form: secret for secret in secrets for form in _forms(secret) if len(form.strip()) >= MIN_LENGTH}
        if not forms.keys() <= self._known.keys():
            self._known = self._known | forms  # A new dict, since the web's threads read it.
            self._longest_first = sorted(self._known, key=len, reverse=True)

    def found_in(self, encoded: bytes) -> list[str]:
        """The secrets in a value that is encoded as JSON, in which bytes are base64."""
        if not self._known:
            return []
        texts = [encoded, *map(base64.b64decode, _BYTES.findall(encoded))]
        forms = (
            (form.encode(errors="surrogatepass"), json.dumps(form)[1:-1].encode(), secret)
            for form, secret in self._known.items()
        )
        return sorted(
            {secret for raw, escaped, secret in forms if any(raw in text or escaped in text for text in texts)}
        )

    def mask_value(self, value: Any) -> Any:
        """Plain JSON, with the secrets in its text hidden, and whatever stands under a sensitive name."""
        return _hidden(value, Masker(secrets_in(value)), self)

    def mask(self, text: str) -> str:
        for secret in self._longest_first:
            text = text.replace(secret, MASK)
        return text


def _hidden(value: Any, *maskers: Masker) -> Any:
    match value:
        case str():
            return functools.reduce(lambda text, masker: masker.mask(text), maskers, value)
        case Mapping():
            return {_hidden(key, *maskers): _hidden(item, *maskers) for key, item in value.items()}
        case list() | tuple():
            return [_hidden(item, *maskers) for item in value]
    return value


def _forms(secret: str) -> Iterator[str]:
    """A secret as it shows up in URLs, reprs and JSON, and line by line, since logs are masked by the line."""
    with contextlib.suppress(UnicodeEncodeError):
        yield from (quote(secret, safe=""), quote(secret), quote_plus(secret))
    yield from (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1])
    yield from (line.strip() for line in secret.splitlines())


def secrets_in(value: object, name: str = "", more_names: str = "") -> Iterator[str]:
    """The text in `value` that stands under a sensitive name. `more_names` is a comma-separated list."""
    words = (*_SENSITIVE, *filter(None, more_names.lower().replace(" ", "").split(",")))
    return _search(value, any(word in name.lower() for word in words), words)


def _search(value: object, sensitive: bool, words: tuple[str, ...]) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _search(item, sensitive or any(word in str(key).lower() for word in words), words)
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _search(item, sensitive, words)
    elif sensitive and isinstance(value, str):
        yield value


def secrets_of_variable(key: str, text: str, more_names: str = "") -> list[str]:
    found = list(secrets_in(text, key, more_names))
    with contextlib.suppress(ValueError):
        found += secrets_in(json.loads(text), key, more_names)
    return found


def secrets_of_connection(connection: ConnectionSpec, more_names: str = "") -> list[str]:
    return [*secrets_in(connection.password, "password"), *secrets_in(extra_of(connection), "", more_names)]


def secrets_of_environment(environ: Mapping[str, str], more_names: str = "") -> Iterator[str]:
    """Every task inherits these variables, and can print them without asking for them."""
    for name, text in environ.items():
        if name.startswith("AIRFLOW_VAR_"):
            yield from secrets_of_variable(name.removeprefix("AIRFLOW_VAR_"), text, more_names)
        elif name.startswith("AIRFLOW_CONN_"):
            try:
                yield from secrets_of_connection(parse_connection(name, text), more_names)
            except WindwardError:
                yield text
