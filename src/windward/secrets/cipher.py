"""Encrypts stored Variables and connections with the installation's own key."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from windward.model.errors import WindwardError


class Cipher:
    def __init__(self, key_file: Path, configured_keys: str | None = None) -> None:
        """`configured_keys` is a comma-separated list, the first of which encrypts."""
        self._key_file = key_file
        self._configured_keys = configured_keys

    def encrypt(self, data: bytes) -> bytes:
        return self._fernet.encrypt(data)

    def decrypt(self, token: bytes, what: str) -> bytes:
        try:
            return self._fernet.decrypt(token)
        except InvalidToken:
            raise WindwardError(
                f"{what} was encrypted with another key. Put that key back in {self._source}, or set the value again."
            ) from None

    @property
    def _source(self) -> str:
        return "[core] fernet_key" if self._configured_keys else str(self._key_file)

    @functools.cached_property
    def _fernet(self) -> MultiFernet:
        keys = self._configured_keys or self._stored_key()
        try:
            return MultiFernet([Fernet(key.strip()) for key in keys.split(",")])
        except ValueError:
            raise WindwardError(f"{self._source} is not a Fernet key: 32 bytes in URL-safe base64.") from None

    def _stored_key(self) -> str:
        if not self._key_file.exists():
            # Written aside and linked into place, so that of two first starts both get the same whole key.
            with tempfile.NamedTemporaryFile(dir=self._key_file.parent) as draft:
                draft.write(Fernet.generate_key())
                draft.flush()
                os.fsync(draft.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, self._key_file)
        return self._key_file.read_text("ascii")
