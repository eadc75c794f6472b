"""Users, roles, tokens and passwords. They are not run state, so changes go straight to the store and its audit log."""

import math
import re
import secrets
import threading
import time
import unicodedata
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import argon2

from windward.model.access import ADMIN, ROLES, Token, TokenKind, User
from windward.model.errors import ConflictError, NotFoundError, WindwardError, not_found
from windward.model.i18n import Phrase
from windward.model.ids import MAX_ID_LENGTH, digest
from windward.queries import lookups
from windward.store import auth as auth_store
from windward.store.db.database import Store, Transaction

#: Limits concurrent hashes: each takes 64 MiB, and anyone can cause one by trying to log in.
_HASH_SLOTS = threading.Semaphore(2)
_HASHER = argon2.PasswordHasher()
FIRST_ADMIN = "admin"
MAX_PASSWORD_LENGTH = 1024
LINK_LIFETIME = timedelta(hours=1)
#: How many characters of a token's id are shown to users, who name the token by them.
SHORT_ID_LENGTH = 12
_NAME = re.compile(r"[\w.@+-]+( [\w.@+-]+)*")
#: Failed logins are counted over this many seconds.
WINDOW_SECONDS = 300
#: The failures allowed in that time. One address cannot lock a user out, and many cannot guess without end.
PER_USER_AND_ADDRESS, PER_USER, PER_ADDRESS = 5, 20, 50


def random_password() -> str:
    """Generate a password without characters that look alike, or that a shell treats specially."""
    return "".join(secrets.choice("abcdefghjkmnpqrstuvwxyzABCDEFGHJKMNPQRSTUVWXYZ23456789") for _ in range(20))


def verify_password(password: str, password_hash: str | None) -> bool:
    """Check a password against its hash. With no hash it fails just as slowly, to hide which users exist."""
    if password_hash is None:
        _argon2_hash(password)
        return False
    try:
        with _HASH_SLOTS:
            return _HASHER.verify(password_hash, _encode_password(password))
    except (argon2.exceptions.VerificationError, argon2.exceptions.InvalidHashError):
        return False


def hash_password(password: str) -> str:
    """Validate a new password and return its argon2 hash. This is slow, so call it outside any transaction."""
    if not 0 < len(password) <= MAX_PASSWORD_LENGTH:
        raise WindwardError(Phrase("A password has 1 to {limit} characters.", limit=MAX_PASSWORD_LENGTH))
    return _argon2_hash(password)


def list_roles(tx: Transaction) -> list[str]:
    """Return all roles: built in, created by users, or named in a DAG's `access_control`."""
    named = {role for dag in lookups.current_dags(tx) for role in dag.spec.access_control}
    return [*ROLES, *sorted({*auth_store.custom_roles(tx), *named} - ROLES.keys())]


def get_user(tx: Transaction, username: str) -> User:
    """Return a user, or raise NotFoundError with the nearest name."""
    if found := auth_store.get_user(tx, username):
        return found
    known = [user.username for user in auth_store.list_users(tx)]
    cause = Phrase("There is no user {name!r}.", name=username)
    raise not_found(cause, username, known, Phrase("`windward users list` shows them all."))


@dataclass(frozen=True)
class UserManager:
    """Changes users, roles and tokens in one transaction, and records each change in the audit log as `actor`."""

    tx: Transaction
    actor: str
    now: datetime

    def create_user(self, user: User, password_hash: str) -> None:
        _check_name(user.username)
        for field in ("email", "first_name", "last_name"):
            _check_length(field, getattr(user, field))
        self._check_roles(user.roles)
        if auth_store.get_user(self.tx, user.username):
            raise ConflictError(
                Phrase(
                    "There is already a user '{name}'. Choose another name, or reset that user's password.",
                    name=user.username,
                )
            )
        auth_store.add_user(self.tx, user, password_hash)
        self._audit("create_user", username=user.username, roles=user.roles)

    def delete_user(self, username: str) -> None:
        deleted = get_user(self.tx, username)
        auth_store.delete_user(self.tx, deleted.username)
        self._audit("delete_user", username=username, roles=deleted.roles)

    def set_password(self, username: str, password_hash: str, keep_token: str = "") -> None:
        """Set the password, and end the user's logins and tokens, except the one whose id is `keep_token`.

        Whoever knew the old password may have made tokens with it.
        """
        user = get_user(self.tx, username)
        auth_store.update_user(self.tx, user.username, password_hash=password_hash, provisional=False)
        auth_store.delete_tokens_of(self.tx, username, keep_token)
        self._audit("reset_password", username=username)

    def set_email(self, username: str, email: str) -> None:
        _check_length("email", email)
        if email != get_user(self.tx, username).email:
            auth_store.update_user(self.tx, username, email=email)
            self._audit("set_email", username=username)

    def set_roles(self, username: str, names: list[str]) -> None:
        """Replace a user's roles."""
        current = get_user(self.tx, username).roles
        added = [name for name in names if name not in current]
        removed = [name for name in current if name not in names]
        self._check_roles(added)
        auth_store.update_user(self.tx, username, roles=list(dict.fromkeys(names)))
        self._audit("set_roles", username=username, roles=names, added=added, removed=removed)

    def create_role(self, name: str) -> bool:
        """Create the role. Return False, and change nothing, if it exists."""
        _check_name(name)
        if name in (*ROLES, *auth_store.custom_roles(self.tx)):
            return False
        auth_store.add_role(self.tx, name)
        self._audit("create_role", role=name)
        return True

    def delete_role(self, name: str) -> None:
        """Delete a custom role, and take it from the users who have it."""
        if name in ROLES:
            raise WindwardError(f"The role {name} is built in, and cannot be deleted.")
        self._check_roles([name])
        for user in auth_store.list_users(self.tx):
            if name in user.roles:
                self.set_roles(user.username, [role for role in user.roles if role != name])
        auth_store.delete_role(self.tx, name)
        self._audit("delete_role", role=name)

    def create_token(self, username: str, kind: TokenKind, lifetime: timedelta | None, name: str = "") -> str:
        """Create a token and return its secret. Only a digest of the secret is stored."""
        _check_length("name", name)
        secret = f"ww_{secrets.token_urlsafe(32)}"
        token = Token(
            id=digest(secret),
            username=get_user(self.tx, username).username,
            kind=kind,
            name=name,
            created_at=self.now,
            expires_at=self.now + lifetime if lifetime else None,
        )
        auth_store.add_token(self.tx, token)
        if kind is TokenKind.LOGIN:
            auth_store.update_user(self.tx, username, last_login=self.now)
        event = {TokenKind.LOGIN: "login", TokenKind.API: "create_token", TokenKind.LINK: "create_login_link"}[kind]
        self._audit(event, username=username, token=token.id[:SHORT_ID_LENGTH], name=name)
        return secret

    def revoke_token(self, token_id: str) -> None:
        """Delete a token, given its id or the short form of that."""
        short_id = token_id[:SHORT_ID_LENGTH]
        found = [token for token in auth_store.list_tokens(self.tx, self.now) if token.id[:SHORT_ID_LENGTH] == short_id]
        if not found:
            raise NotFoundError(
                Phrase("There is no token {id!r}. `windward tokens list` shows their ids.", id=short_id)
            )
        for token in found:
            auth_store.delete_token(self.tx, token.id)
            self._audit("revoke_token", username=token.username, token=short_id, name=token.name)

    def create_first_admin(self) -> str | None:
        """Create the user `admin` if there are no users, and return its generated password."""
        if auth_store.list_users(self.tx):
            return None
        password = random_password()
        admin = User(username=FIRST_ADMIN, roles=[ADMIN], provisional=True, created_at=self.now)
        self.create_user(admin, hash_password(password))
        return password

    def link_for_first_admin(self) -> str | None:
        """Return the secret of a one-time login link for `admin`, if that user exists and is still an Admin."""
        first = auth_store.get_user(self.tx, FIRST_ADMIN)
        return self.create_token(FIRST_ADMIN, TokenKind.LINK, LINK_LIFETIME) if first and ADMIN in first.roles else None

    def _check_roles(self, names: list[str]) -> None:
        known = list_roles(self.tx)
        for name in names:
            if name not in known:
                fix = Phrase(
                    "Use one of {roles}, or make it with `windward roles create`.", roles=", ".join(known[:20])
                )
                raise not_found(Phrase("There is no role {name!r}.", name=name), name, known, fix)

    def _audit(self, event: str, **detail: object) -> None:
        given = {name: value for name, value in detail.items() if value != ""}
        auth_store.add_audit_entry(self.tx, self.now, self.actor, event, detail=given)


class NotLoggedInError(WindwardError):
    """A password, token or login link is missing or wrong."""


class TooManyAttemptsError(WindwardError):
    """A login was rejected because too many have failed."""

    def __init__(self, seconds: int) -> None:
        super().__init__(Phrase("Too many failed logins. Try again in {seconds} s.", seconds=seconds))
        self.seconds = seconds


class _FailedLogin(NamedTuple):
    at: float
    #: A digest of the username, since what was typed may be very long, or a password.
    user: str
    address: str
    password_hash: str | None


class LoginThrottle:
    """Limit failed logins by user and by address, to slow down password guessing."""

    def __init__(self) -> None:
        self._failures: list[_FailedLogin] = []
        self._lock = threading.Lock()

    def attempt(self, username: str, address: str, now: float, password_hash: str | None = None) -> None:
        """Count a login as failed until `succeeded`, so that concurrent guesses count too. Raise if it is one too many.

        `password_hash` is the user's stored one. Failures against an earlier password are forgotten, so a reset
        lifts the lock on every server, whichever process made it.
        """
        user = digest(username)
        with self._lock:
            recent = [failure for failure in self._failures if failure.at > now - WINDOW_SECONDS]
            self._failures = [
                failure for failure in recent if failure.user != user or failure.password_hash == password_hash
            ]
            of_user = [failure for failure in self._failures if failure.user == user]
            for limit, failures in (
                (PER_USER_AND_ADDRESS, [failure for failure in of_user if failure.address == address]),
                (PER_USER, of_user),
                (PER_ADDRESS, [failure for failure in self._failures if failure.address == address]),
            ):
                if len(failures) >= limit:
                    raise TooManyAttemptsError(math.ceil(failures[-limit].at + WINDOW_SECONDS - now))
            self._failures.append(_FailedLogin(now, user, address, password_hash))

    def succeeded(self, username: str, address: str) -> None:
        """Forget a user's failures from one address."""
        client = (digest(username), address)
        with self._lock:
            self._failures = [failure for failure in self._failures if (failure.user, failure.address) != client]


class Logins:
    """Exchange passwords and login links for tokens, and find the user of a token."""

    def __init__(self, store: Store, lifetime: timedelta) -> None:
        self.lifetime = lifetime
        self._store, self._throttle = store, LoginThrottle()

    def log_in(self, username: str, password: str, address: str) -> str:
        """Return a new login token, or raise if the password is wrong."""
        password_hash, is_correct = self._verify(username, password, address)
        with self._store.write() as tx:
            # The password may have been reset while it was being checked.
            if is_correct and auth_store.password_hash(tx, username) == password_hash:
                return self._create_token(tx, username)
            if password_hash:  # An unknown name is not recorded, since it is often a password in the wrong box.
                auth_store.add_audit_entry(tx, datetime.now(UTC), username, "failed_login")
        raise NotLoggedInError(Phrase("The username or the password is wrong."))

    def log_in_by_link(self, secret: str) -> str:
        """Return a new login token for the secret of a login link. A link works once."""
        with self._store.write() as tx:
            if user := auth_store.token_user(tx, digest(secret), [TokenKind.LINK], datetime.now(UTC)):
                auth_store.delete_token(tx, digest(secret))
                return self._create_token(tx, user.username)
        raise NotLoggedInError(Phrase("That link was used already, or is over an hour old. Log in with a password."))

    def log_out(self, token: str) -> None:
        """Revoke a login token."""
        with self._store.write() as tx:
            if user := auth_store.token_user(tx, digest(token), [TokenKind.LOGIN], datetime.now(UTC)):
                auth_store.delete_token(tx, digest(token))
                auth_store.add_audit_entry(tx, datetime.now(UTC), user.username, "logout")

    def check_password(self, username: str, password: str, address: str) -> bool:
        """Return whether a password is correct. A wrong one counts towards the limit on failed logins."""
        return self._verify(username, password, address)[1]

    def user_for_token(self, token: str) -> User | None:
        """Return the user of a login token or an API token, or None if the token is not valid."""
        with self._store.read() as tx:
            return auth_store.token_user(tx, digest(token), [TokenKind.API, TokenKind.LOGIN], datetime.now(UTC))

    def _verify(self, username: str, password: str, address: str) -> tuple[str | None, bool]:
        """Return the user's stored password hash, and whether the password matches it."""
        with self._store.read() as tx:
            password_hash = auth_store.password_hash(tx, username)
        self._throttle.attempt(username, address, time.monotonic(), password_hash=password_hash)
        is_correct = verify_password(password, password_hash)
        if is_correct:
            self._throttle.succeeded(username, address)
        return password_hash, is_correct

    def _create_token(self, tx: Transaction, username: str) -> str:
        return UserManager(tx, username, datetime.now(UTC)).create_token(username, TokenKind.LOGIN, self.lifetime)


def _argon2_hash(password: str) -> str:
    with _HASH_SLOTS:
        return _HASHER.hash(_encode_password(password))


def _encode_password(password: str) -> bytes:
    # Keyboards differ in whether they compose Hangul and accents.
    return unicodedata.normalize("NFC", password).encode(errors="surrogatepass")


def _check_name(name: str) -> None:
    if len(name) > MAX_ID_LENGTH or not _NAME.fullmatch(name):
        raise WindwardError(
            Phrase("A name has 1 to {limit} letters, digits, single spaces or any of _ . @ + -", limit=MAX_ID_LENGTH)
        )


def _check_length(what: str, text: str) -> None:
    if len(text) > MAX_ID_LENGTH or "\0" in text:
        raise WindwardError(
            Phrase("The {what} may have up to {limit} characters, none of them NUL.", what=what, limit=MAX_ID_LENGTH)
        )
