"""The secrets that are masked on a whole server or worker, and not only in the tasks that received them."""

import threading
from collections import Counter
from collections.abc import Iterable

from windward.secrets.masking import Masker, is_common

#: Every line of every log is searched for each of these, so their number must not grow with a server's history.
MAX_RECENT = 256


class SharedMasker(Masker):
    """Masks the present secrets of each source, such as a connection, and the most recent of all others.

    It leaves out short and common values, which would strike ordinary words out of unrelated logs.
    """

    def __init__(self, lasting: Iterable[str] = ()) -> None:
        """`lasting` are masked as they are, for as long as this exists."""
        self._lock = threading.Lock()
        self._by_source: dict[str, set[str]] = {}
        #: An ordered set, oldest first.
        self._recent: dict[str, None] = {}
        #: For each secret, how many sources have it. The recent ones count as one source, and so do the lasting ones.
        self._holders = Counter(set(lasting))
        super().__init__(self._holders)

    def set_source(self, source: str, secrets: Iterable[str]) -> None:
        """Replace the secrets of one source. Those that it no longer has become recent ones."""
        new = {secret for secret in secrets if not is_common(secret)}
        with self._lock:
            old = self._by_source.pop(source, set())
            if new:
                self._by_source[source] = new
            self._hold(new - old)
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
                self._hold([secret])
            self._recent[secret] = None
        oldest = list(self._recent)[:-MAX_RECENT]
        for secret in oldest:
            del self._recent[secret]
        self._release(oldest)

    def _hold(self, secrets: Iterable[str]) -> None:
        self._holders.update(secrets)
        self.add(secrets)

    def _release(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            self._holders[secret] -= 1
            if not self._holders[secret]:
                del self._holders[secret]
                self._remove(secret)
