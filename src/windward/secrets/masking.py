"""Decide which values are secrets, and mask them in text.

`more_names` is always the comma-separated text of `[core] sensitive_var_conn_names`.
"""

import base64
import contextlib
import functools
import itertools
import json
import re
import string
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus, unquote

from windward.model.connections import ConnectionSpec, parse_connection, parse_extra
from windward.model.errors import WindwardError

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
_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:[\d:.]+(?:Z|[-+][\d:]+)?)?")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_A-Za-z]+")
_SEPARATORS = (string.punctuation + string.whitespace).encode()
_ANY_SEPARATORS = r"[\W_]*"

MASK = "***"
#: A shorter secret is masked only as a whole word. Masking it inside words would garble logs and give it away.
MIN_LENGTH = 4
#: The most secrets that one value, such as a list of "tokens", can add. Every log line is searched for each.
MAX_PER_VALUE = 200
#: A longer secret is searched for in pieces of this length, up to this many.
MAX_LENGTH, MAX_PIECES = 8192, 8

#: Text that may occur by chance: under 6 characters, a number of up to 8 digits, or one word of up to 10 letters.
_COMMON = re.compile(r".{0,5}|\d{1,8}|[A-Z]?[a-z]{1,9}|[a-z]{10}|[A-Z]{1,10}")
_LONGER_COMMON_WORDS = frozenset({"administrator", "development", "elasticsearch", "integration", "placeholder"})
_BASE64_VALUE = re.compile(
    rb'"__type__":"(?:bytes|dataframe)","value":"((?:[A-Za-z0-9+/]{4})*+(?:[A-Za-z0-9+/=]{4})?)"'
)
#: The password in text that is known to be a URL or a host, which need not have a scheme.
_URL_PASSWORD = re.compile(r"(?:^|//)[^/@:\s]*:([^/\s]+)@")
#: The password of a URL in any text. A port before a query or a list is not one, and neither is a placeholder.
_EMBEDDED_URL_PASSWORD = re.compile(r"""://[^/@:\s"]*:(?!\d{1,5}[?#,;']|\$?\{+[\w.]*\}+@|\*+@)([^/\s"]+)@""")
#: A word also starts after an escape in a repr, in JSON or in a URL, and after a short option, as in `mysql -pabc`.
_WORD_START = r"(?:(?<![^\W_])|(?<=\\[nrt])|(?<=\\u[0-9a-f]{4})|(?<=%[0-9A-F]{2})|(?<=[\s'\"]-[A-Za-z]))"

#: The most recent secrets that a `SharedMasker` keeps. Every log line is searched for each, so they are bounded.
MAX_RECENT = 256


class SensitiveNames:
    """The names that mark a secret. They match in any case and with any separators: `X-API-Key`, `apiKey`."""

    def __init__(self, more_names: str) -> None:
        words = [word for word in (*_SENSITIVE_WORDS, *more_names.lower().split(",")) if _without_separators(word)]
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
        if (words[-1] in _SETTING_SUFFIXES or _DATE.fullmatch(text)) and not ends_in_sensitive_word:
            return False
        if isinstance(value, str) and not _NUMBER.fullmatch(text.strip()):
            return True
        if words[0] in _QUANTITY_PREFIXES:
            return False
        may_be_a_code = isinstance(value, str) and len(text) >= _MIN_CODE_DIGITS and words[-1] != "tokens"
        return ends_in_sensitive_word or may_be_a_code


class _Form(NamedTuple):
    """One way in which a secret can be written."""

    #: Several secrets can share a form, as private keys share their first line.
    secrets: tuple[str, ...]
    raw: bytes
    as_json: bytes


class Masker:
    """Replaces known secrets with `***`. It also masks all that its `parent` knows, and never adds to that."""

    def __init__(self, secrets: Iterable[str] = (), parent: "Masker | None" = None) -> None:
        self._parent = parent
        #: The forms to mask, by their text. The dict is replaced and never changed, since other threads read it.
        self._known: dict[str, _Form] = {}
        #: The forms of short secrets, each with its secret. It too is replaced and never changed.
        self._short: dict[str, str] = {}
        self.add(secrets)

    @property
    def own_secrets(self) -> list[str]:
        """The secrets that were added to this masker, without those of `parent`."""
        return sorted({secret for form in self._known.values() for secret in form.secrets}.union(self._short.values()))

    def add(self, secrets: Iterable[str]) -> None:
        """Mask these secrets from now on."""
        added: dict[str, _Form] = {}
        for secret in secrets:
            if _is_short(secret) and secret.strip().strip("*"):
                self._short = self._short | {form.strip(): secret for form in _forms(secret) if form.strip()}
            for text in self._forms_to_mask(secret):
                known = added.get(text) or self._known.get(text)
                if not known and len(text.strip()) >= MIN_LENGTH:
                    added[text] = _Form((secret,), text.encode(errors="surrogatepass"), json.dumps(text)[1:-1].encode())
                elif known and secret not in known.secrets:
                    added[text] = known._replace(secrets=(*known.secrets, secret))
        if added:
            self._known = self._known | added

    def _forms_to_mask(self, secret: str) -> Iterable[str]:
        return _forms(secret)

    def _remove(self, secret: str) -> None:
        known = dict(self._known)
        for text in known.keys() & set(_forms(secret)):
            others = tuple(other for other in known[text].secrets if other != secret)
            if others:
                known[text] = known[text]._replace(secrets=others)
            else:
                del known[text]
        self._known = known

    def found_in(self, encoded: bytes) -> list[str]:
        """Return the known secrets that occur in an encoded value, including its base64 bytes and data frames."""
        inherited = self._parent.found_in(encoded) if self._parent else []
        if not self._known and not self._short:
            return inherited
        texts = [encoded, *map(base64.b64decode, _BASE64_VALUE.findall(encoded))]
        found = {
            form.secrets[-1]
            for text in texts
            for form in self._known.values()
            if form.raw in text or (form.as_json != form.raw and form.as_json in text)
        }
        if self._short:
            pattern = _whole_word_pattern(frozenset(self._short))
            for text in texts:
                found.update(self._short[word[0]] for word in pattern.finditer(text.decode(errors="replace")))
        return sorted(found.union(inherited))

    def mask_value(self, value: Any, name: str = "", more_names: str = "") -> Any:
        """Return plain JSON with the known secrets masked, as well as all values under a sensitive name."""
        names = sensitive_names(more_names)
        masker = Masker(secrets_of_value(value, name, more_names), parent=self)
        return _mask_json(value, name, names.match(name), names, masker)

    def mask(self, text: str) -> str:
        """Return the text with the known secrets masked."""
        return self._replace(text, self._spans(text))

    def mask_strings(self, value: Any) -> Any:
        """Return plain JSON with the known secrets masked in its strings. Sensitive names are not considered."""
        match value:
            case str():
                return self.mask(value)
            case dict():
                return {key: self.mask_strings(item) for key, item in value.items()}
            case list() | tuple():
                return [self.mask_strings(item) for item in value]
        return value

    def mask_start(self, text: str) -> tuple[str, str]:
        """Split an unfinished text into a masked start and an unmasked rest that may be the beginning of a secret."""
        spans = self._spans(text)
        forms = (*self._all_forms(), *self._all_short_forms())
        cut = min((_start_of_prefix(text, form) for form in forms), default=len(text))
        cut = min((start for start, end in spans if start < cut < end), default=cut)
        return self._replace(text[:cut], [span for span in spans if span[0] < cut]), text[cut:]

    def _spans(self, text: str) -> list[tuple[int, int]]:
        """Return the ranges of all secrets in a text. Masking them one by one would leave parts of overlapping ones."""
        spans = []
        for form in self._all_forms():
            index = text.find(form)
            while index >= 0:
                end = index + len(form)
                spans.append((index, end))
                overlapping = text.rfind(form, index + 1, end + len(form) - 1)
                index = overlapping if overlapping >= 0 else text.find(form, end)
        return sorted(spans, key=lambda span: (span[0], -span[1]))

    def _replace(self, text: str, spans: list[tuple[int, int]]) -> str:
        visible, masked_until = [], 0
        for start, end in spans:
            if start >= masked_until:
                visible.append(text[masked_until:start])
            masked_until = max(masked_until, end)
        text = MASK.join([*visible, text[masked_until:]]) if spans else text
        short = self._all_short_forms()
        return _whole_word_pattern(short).sub(MASK, text) if short else text

    def knows(self, text: str) -> bool:
        """Return whether the whole text is a known secret."""
        return text in self._known or text in self._short or bool(self._parent and self._parent.knows(text))

    def _all_short_forms(self) -> frozenset[str]:
        return self._parent._all_short_forms().union(self._short) if self._parent else frozenset(self._short)

    def _all_forms(self) -> Iterable[str]:
        return itertools.chain(self._known, self._parent._all_forms()) if self._parent else self._known


class SharedMasker(Masker):
    """The masker of a whole server or worker.

    It masks the current secrets of each source, such as a connection, and the most recent of all other secrets. It
    skips short and common values, which would mask ordinary words in unrelated logs.
    """

    def __init__(self, permanent: Iterable[str] = ()) -> None:
        """Start with `permanent` secrets, which are always masked, even if they are common."""
        #: Rises whenever `all_secrets` may have changed.
        self.version = 0
        self._lock = threading.Lock()
        self._by_source: dict[str, set[str]] = {}
        #: An ordered set, oldest first.
        self._recent: dict[str, None] = {}
        #: For each secret, how many sources have it. The recent ones count as one source, as do the permanent ones.
        self._reference_counts = Counter(set(permanent))
        super().__init__(self._reference_counts)

    @property
    def recent(self) -> list[str]:
        with self._lock:
            return list(self._recent)

    def all_secrets(self) -> frozenset[str]:
        with self._lock:
            return frozenset(self._reference_counts)

    def mirror(self, added: Iterable[str], removed: Iterable[str]) -> None:
        """Apply the changes to another masker's `all_secrets`, so that this one masks all that it does."""
        with self._lock:
            self._retain(list(added))
            self._release(removed)

    def set_source(self, source: str, secrets: Iterable[str]) -> None:
        """Replace the secrets of one source. Its former secrets stay masked as recent ones."""
        new = {secret for secret in secrets if not is_common(secret)}
        with self._lock:
            old = self._by_source.pop(source, set())
            if new:
                self._by_source[source] = new
            self._retain(new - old)
            self._add_recent(old - new)
            self._release(old - new)

    def add_recent(self, secrets: Iterable[str]) -> None:
        """Mask these until `MAX_RECENT` newer ones have been added."""
        with self._lock:
            self._add_recent([secret for secret in secrets if not is_common(secret)][-MAX_RECENT:])

    def _forms_to_mask(self, secret: str) -> Iterable[str]:
        """Leave out a common line of a longer secret, such as a port in a JSON document."""
        forms = super()._forms_to_mask(secret)
        return forms if is_common(secret) else [form for form in forms if not is_common(form)]

    def _add_recent(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            if secret in self._recent:
                del self._recent[secret]
            else:
                self._retain([secret])
            self._recent[secret] = None
        oldest = list(self._recent)[:-MAX_RECENT]
        for secret in oldest:
            del self._recent[secret]
        self._release(oldest)

    def _retain(self, secrets: Collection[str]) -> None:
        if secrets:
            self._reference_counts.update(secrets)
            self.add(secrets)
            self.version += 1

    def _release(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            self._reference_counts[secret] -= 1
            if not self._reference_counts[secret]:
                del self._reference_counts[secret]
                self._remove(secret)
                self.version += 1


@functools.cache
def sensitive_names(more_names: str = "") -> SensitiveNames:
    """Return the built-in sensitive names, together with `more_names`."""
    return SensitiveNames(more_names)


def secrets_in(value: object, name: str = "", more_names: str = "") -> Iterator[str]:
    """Yield the values that are under a sensitive name, and the passwords of URLs."""
    names = sensitive_names(more_names)
    return _search(value, name, names.match(name), names)


def secrets_of_value(value: object, name: str = "", more_names: str = "") -> list[str]:
    """Return the secrets that `secrets_in` finds, limited in number and length, for a value of any size."""
    whole = list(itertools.islice(dict.fromkeys(filter(None, secrets_in(value, name, more_names))), MAX_PER_VALUE))
    # The first pieces of all secrets come first. A last piece overlaps the one before, so that it has full length.
    pieces = (
        secret[: start + MAX_LENGTH][-MAX_LENGTH:]
        for start in range(0, MAX_PIECES * MAX_LENGTH, MAX_LENGTH)
        for secret in whole
        if start < len(secret)
    )
    return list(dict.fromkeys(pieces))[:MAX_PER_VALUE]


def secrets_of_xcom(key: str, encoded: bytes, more_names: str = "") -> list[str]:
    """Return the secrets in an XCom's key and value. The value is parsed only if a quick search finds a sign of one."""
    names, text, found = sensitive_names(more_names), encoded.decode(), list(secrets_in(key))
    if names.match(key) or names.may_be_in(text) or _EMBEDDED_URL_PASSWORD.search(text):
        found += secrets_of_value(json.loads(encoded, object_hook=_without_type_tag), key, more_names)
    return found


def has_sensitive_name(text: str, more_names: str = "") -> bool:
    """Return whether the text contains a word that marks a secret, such as `password`."""
    return sensitive_names(more_names).match(text)


def may_hold_secret(text: str, more_names: str = "") -> bool:
    """Return whether a value that is written as `text` is worth searching for secrets."""
    return has_sensitive_name(text, more_names) or bool(_EMBEDDED_URL_PASSWORD.search(text))


def is_common(secret: str) -> bool:
    """Return whether a secret is so short or so ordinary that unrelated text may well contain it."""
    text = secret.strip()
    return bool(_COMMON.fullmatch(text) or _DATE.fullmatch(text)) or text.lower() in _LONGER_COMMON_WORDS


def secrets_of_variable(key: str, text: str, more_names: str = "") -> list[str]:
    """Return the secrets of a Variable, which may be plain text or JSON."""
    found = list(secrets_in(text, key, more_names))
    with contextlib.suppress(ValueError):
        found += secrets_in(json.loads(text), key, more_names)
    return found


def secrets_of_connection(connection: ConnectionSpec, more_names: str = "") -> list[str]:
    """Return a connection's password, the secrets in its extra, and the passwords of URLs in its host and extra."""
    extra = parse_extra(connection)
    found = [*secrets_in(connection.password, "password"), *secrets_in(extra, "", more_names)]
    for text in (connection.host, *extra.values()):
        if isinstance(text, str):
            for password in _URL_PASSWORD.findall(text):
                found += [password, unquote(password)]
    return found


def mask_url_passwords(text: str) -> str:
    """Return the text with the password of each URL in it masked."""
    return _URL_PASSWORD.sub(lambda url: f"{text[url.start() : url.start(1)]}{MASK}@", text)


def secrets_of_environment(environ: Mapping[str, str], more_names: str = "") -> Iterator[str]:
    """Yield the texts to mask for environment variables, which every task inherits and can print."""
    for name, text in environ.items():
        if name.startswith("AIRFLOW_VAR_"):
            key = name.removeprefix("AIRFLOW_VAR_")
            named = secrets_of_variable(key, mask_url_passwords(text), more_names)
            for secret in secrets_of_variable(key, text, more_names):
                # A task that reads the Variable masks such a secret itself. Other tasks can only print the whole text.
                if _is_short(secret) or (is_common(secret) and secret not in named):
                    yield f"{name}={text}" if _is_short(text) else text
                else:
                    yield secret
        elif name.startswith("AIRFLOW_CONN_"):
            try:
                secrets = secrets_of_connection(parse_connection(name, text), more_names)
            except WindwardError:
                secrets = [text]
            # A task that reads the connection masks a common password itself. Other tasks can only print the whole URI.
            yield from (text if is_common(secret) else secret for secret in secrets)
        elif name.startswith(("AIRFLOW__", "WINDWARD__")):
            # A setting is a secret itself, or is JSON that may hold some, as a secrets backend's arguments do.
            key = name.rpartition("__")[2]
            secrets = secrets_of_variable(key if sensitive_names(more_names).match_end(key) else "", text, more_names)
            yield from (secret for secret in secrets if not is_common(secret))


def _without_separators(text: str) -> bytes:
    return text.lower().encode(errors="replace").translate(None, _SEPARATORS)


def _pattern_for(word: str) -> str:
    """Return a regex for a word. With extra separators inside, it must be a whole word: `to_kenya` has no `token`."""
    parts = re.findall(r"[^\W_]+", word) or [word]
    anywhere = _ANY_SEPARATORS.join(map(re.escape, parts))
    split_up = _ANY_SEPARATORS.join(map(re.escape, "".join(parts)))
    return rf"{anywhere}|(?<![^\W_]){split_up}s?(?![^\W_])"


def _start_of_prefix(text: str, form: str) -> int:
    """Return the start of the longest suffix of `text` that is a prefix of `form`, or `len(text)` if there is none."""
    index = text.find(form[0], max(len(text) - len(form), 0))
    while index >= 0 and not form.startswith(text[index:]):
        index = text.find(form[0], index + 1)
    return index if index >= 0 else len(text)


@functools.lru_cache(maxsize=64)
def _whole_word_pattern(texts: frozenset[str]) -> re.Pattern[str]:
    alternatives = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    # The lookahead is only for speed: it fails at most positions, before the lookbehinds are tried.
    return re.compile(rf"(?={alternatives}){_WORD_START}(?:{alternatives})(?![^\W_])")


def _is_short(secret: str) -> bool:
    return len(secret.strip()) < MIN_LENGTH


def _mask_json(value: Any, name: object, sensitive: bool, names: SensitiveNames, masker: Masker) -> Any:
    match value:
        case Mapping():
            return {
                masker.mask(key): _mask_json(item, key, sensitive or names.match(key), names, masker)
                for key, item in value.items()
            }
        case list() | tuple():
            return [_mask_json(item, name, sensitive, names, masker) for item in value]
    if sensitive and names.is_secret(value, name):
        return MASK
    if isinstance(value, str):
        return masker.mask(value)
    return MASK if _is_number(value) and masker.knows(str(value)) else value


def _forms(secret: str) -> Iterator[str]:
    """Yield a secret as it is written in URLs, reprs and JSON, and each of its lines, since logs are masked by line."""
    with contextlib.suppress(UnicodeEncodeError):
        yield from (quote(secret, safe=""), quote(secret), quote_plus(secret), repr(secret.encode())[2:-1])
    yield from (secret, repr(secret)[1:-1], ascii(secret)[1:-1], json.dumps(secret)[1:-1])
    yield json.dumps(secret, ensure_ascii=False)[1:-1]
    yield "\t".join(secret.splitlines(keepends=True))  # As a runner indents it in a warning or an error.
    yield from (line.strip() for line in secret.splitlines())


def _without_type_tag(fields: dict[str, Any]) -> Any:
    """Return the content of a tagged value. The tags of `protocol.values` are no secret."""
    match fields:
        case {"__type__": "dict", "value": pairs}:
            return dict(pairs)
        case {"__type__": "serialized" | "model" | "fields" | "object", "value": [_, state, *_]}:
            return state
        case {"__type__": "datetime" | "pendulum", "value": [moment, _]}:
            return moment
        case {"__type__": _, "value": content}:
            return content
    return fields


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _search(value: object, name: object, sensitive: bool, names: SensitiveNames) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _search(item, key, sensitive or names.match(key), names)
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _search(item, name, sensitive, names)
    else:
        if sensitive and names.is_secret(value, name):
            yield value if isinstance(value, str) else str(value)
        if isinstance(value, str):
            for password in _EMBEDDED_URL_PASSWORD.findall(value):
                yield from dict.fromkeys((password, unquote(password)))
