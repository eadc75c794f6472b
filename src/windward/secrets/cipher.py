"""Encrypt stored values with the installation's Fernet key."""

import contextlib
import hmac
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from windward.model.errors import WindwardError

#: The name of the key file in the home. It holds keys with commas between them.
KEY_FILE = "fernet.key"


def read_keys(path: Path) -> list[str]:
    """Return the keys in a copy of a home's key file."""
    try:
        keys = [key.strip() for key in path.read_text("utf-8-sig").split(",")]
        for key in keys:
            Fernet(key)
    except OSError as error:
        raise WindwardError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError:
        raise WindwardError(f"{path} is not a Fernet key. Give a copy of a home's {KEY_FILE}.") from None
    return keys


class Cipher:
    """Encrypts with the first key and decrypts with any. The keys are `configured_keys`, or else in `key_file`."""

    def __init__(self, key_file: Path, configured_keys: str | None = None) -> None:
        self._key_file = key_file
        self._configured_keys = configured_keys
        self._loaded: tuple[object, MultiFernet] | None = None
        #: False once there may be encrypted values, which a new key could not read.
        self.may_create_key = True

    def ensure_key(self, *, old_key_is_lost: bool = False) -> None:
        """Create the key file if there is no key, or raise if values were encrypted with one that is missing."""
        if not self._configured_keys and not self._key_file.exists():
            if not self.may_create_key and not old_key_is_lost:
                raise WindwardError(
                    f"{self._key_file} is missing, and the database has values that were encrypted with it. Put that "
                    "file back, or give its key in [core] fernet_key. If the key is lost, run `windward db rotate-key "
                    "--without-key`, and then set the Variables and connections again."
                )
            # A link fails if the file exists, so two concurrent first starts end up with the same key.
            with (
                self._temporary_key_file(Fernet.generate_key().decode()) as temporary,
                contextlib.suppress(FileExistsError),
            ):
                os.link(temporary, self._key_file)
        self.may_create_key = False

    def encrypt(self, data: bytes) -> bytes:
        """Return a Fernet token. The key file is created if there is none."""
        return self._fernet.encrypt(data)

    def decrypt(self, token: bytes, what: str) -> bytes:
        """Return a token's content. `what` names the value in the error if no key fits."""
        try:
            return self._fernet.decrypt(token)
        except InvalidToken:
            raise WindwardError(
                f"{what} was encrypted with another key. Put that key back in {self._source}, or set the value again."
            ) from None

    def keyed_hash(self, data: bytes) -> str:
        """Return a hash that only the holder of the current key can compute."""
        key = self._key_list().partition(",")[0].strip()
        return hmac.new(b"keyed hash:" + key.encode(), data, "sha256").hexdigest()[:32]

    def rotate(self, token: bytes) -> bytes:
        """Return a token encrypted with the first key, or unchanged if its own key is missing."""
        with contextlib.suppress(InvalidToken):
            return self._fernet.rotate(token)
        return token

    def keys(self) -> list[str]:
        """Return the existing keys, without creating one."""
        if not self._configured_keys and not self._key_file.exists():
            return []
        return [key.strip() for key in self._key_list().split(",")]

    def include_keys(self, keys: list[str]) -> None:
        """Put these keys first in the key file. The others stay, since earlier backups may need them."""
        self._replace_keys(",".join(dict.fromkeys([*keys, *self.keys()])))

    def add_key(self) -> None:
        """Put a new key first in the key file. Keys from the settings are left to the user."""
        if not self._configured_keys:
            self._replace_keys(f"{Fernet.generate_key().decode()},{self._key_list()}")

    def retire_old_keys(self) -> None:
        """Remove all keys but the first from the key file."""
        if not self._configured_keys:
            self._replace_keys(self._key_list().partition(",")[0])

    @property
    def _source(self) -> str:
        return "[core] fernet_key" if self._configured_keys else str(self._key_file)

    @property
    def _fernet(self) -> MultiFernet:
        # Another process may have rotated the key.
        version = self._configured_keys or self._key_file_version()
        if not self._loaded or self._loaded[0] != version:
            keys = self._key_list()
            try:
                self._loaded = version, MultiFernet([Fernet(key.strip()) for key in keys.split(",")])
            except ValueError:
                raise WindwardError(f"{self._source} is not a Fernet key: 32 bytes in URL-safe base64.") from None
        return self._loaded[1]

    def _key_file_version(self) -> object:
        with contextlib.suppress(FileNotFoundError):
            status = self._key_file.stat()
            return status.st_ino, status.st_mtime_ns, status.st_size
        return None

    def _key_list(self) -> str:
        """Return the keys with commas between them, and create the key file if it is needed."""
        self.ensure_key()
        return self._configured_keys or self._key_file.read_text("ascii").strip()

    def _replace_keys(self, keys: str) -> None:
        with self._temporary_key_file(keys) as temporary:
            os.replace(temporary, self._key_file)

    @contextlib.contextmanager
    def _temporary_key_file(self, keys: str) -> Iterator[str]:
        descriptor, path = tempfile.mkstemp(dir=self._key_file.parent)
        try:
            with open(descriptor, "w", encoding="ascii") as file:
                file.write(keys)
                file.flush()
                os.fsync(descriptor)
            yield path
            # The key must be on the disk before anything that needs it is.
            folder = os.open(self._key_file.parent, os.O_RDONLY)
            os.fsync(folder)
            os.close(folder)
        finally:
            Path(path).unlink(missing_ok=True)
