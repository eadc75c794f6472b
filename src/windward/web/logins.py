"""Turns a password into a token, and a token into a user."""

import time
from datetime import UTC, datetime, timedelta

from windward.model.access import TokenKind, User
from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.model.phrases import Phrase
from windward.scheduler.accounts import Registry
from windward.secrets import passwords
from windward.store import accounts, audit
from windward.store.database import Transaction
from windward.web.site import Site


class NotLoggedInError(WindwardError):
    pass


def log_in(site: Site, username: str, password: str, address: str) -> str:
    with site.store.read() as tx:
        stored = accounts.password_hash(tx, username)
    site.throttle.attempt(username, address, time.monotonic(), password_hash=stored)
    right = passwords.matches(password, stored)
    with site.store.write() as tx:
        # The password may have been reset while it was being checked.
        if right and accounts.password_hash(tx, username) == stored:
            site.throttle.succeeded(username, address)
            return _begin(site, tx, username)
        if stored:  # An unknown name is not recorded, since it is often a password in the wrong box.
            audit.record(tx, datetime.now(UTC), username, "failed_login")
    raise NotLoggedInError(Phrase("The username or the password is wrong."))


def check_password(site: Site, username: str, password: str, address: str, stored: str | None) -> bool:
    """Check the password of a user who is logged in. A wrong one counts towards the limit on failed logins."""
    site.throttle.attempt(username, address, time.monotonic(), password_hash=stored)
    if not passwords.matches(password, stored):
        return False
    site.throttle.succeeded(username, address)
    return True


def follow_link(site: Site, secret: str) -> str:
    """A link is good once."""
    with site.store.write() as tx:
        if user := accounts.holder(tx, digest(secret), [TokenKind.LINK], datetime.now(UTC)):
            accounts.delete_token(tx, digest(secret))
            return _begin(site, tx, user.username)
    raise NotLoggedInError(Phrase("That link was used already, or is over an hour old. Log in with a password."))


def log_out(site: Site, secret: str) -> None:
    with site.store.write() as tx:
        if user := accounts.holder(tx, digest(secret), [TokenKind.LOGIN], datetime.now(UTC)):
            accounts.delete_token(tx, digest(secret))
            audit.record(tx, datetime.now(UTC), user.username, "logout")


def cookie_name(site: Site) -> str:
    """Browsers share a host's cookies among its ports, and so among instances."""
    return f"windward_{digest(str(site.settings.home))[:8]}"


def holder(tx: Transaction, secret: str) -> User | None:
    return accounts.holder(tx, digest(secret), [TokenKind.API, TokenKind.LOGIN], datetime.now(UTC))


def lifetime(site: Site) -> timedelta:
    return timedelta(seconds=site.settings.api_auth.jwt_expiration_time)


def _begin(site: Site, tx: Transaction, username: str) -> str:
    return Registry(tx, username, datetime.now(UTC)).issue(username, TokenKind.LOGIN, lifetime(site))
