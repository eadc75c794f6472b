"""Passwords, of which only an argon2 hash is kept."""

import secrets
import threading
import unicodedata

import argon2

#: Each hash takes 64 MiB for a moment, and anyone may ask for one.
_AT_ONCE = threading.Semaphore(2)
_HASHER = argon2.PasswordHasher()


def random_password() -> str:
    """Without the characters that look alike, or that a shell would read."""
    return "".join(secrets.choice("abcdefghjkmnpqrstuvwxyzABCDEFGHJKMNPQRSTUVWXYZ23456789") for _ in range(20))


def hashed(password: str) -> str:
    with _AT_ONCE:
        return _HASHER.hash(_encoded(password))


def matches(password: str, stored: str | None) -> bool:
    """With no hash it takes as long to say no, so that the time does not show which users exist."""
    if stored is None:
        hashed(password)
        return False
    try:
        with _AT_ONCE:
            return _HASHER.verify(stored, _encoded(password))
    except (argon2.exceptions.VerificationError, argon2.exceptions.InvalidHashError):
        return False


def _encoded(password: str) -> bytes:
    # Keyboards differ in whether they compose Hangul and accents.
    return unicodedata.normalize("NFC", password).encode(errors="surrogatepass")
