"""People and scripts that call an instance's port."""

from datetime import UTC, datetime
from functools import cache

import requests

from windward import auth
from windward.model.access import TokenKind, User
from windward.store.db.database import Store

from support.instance import WAIT_TIMEOUT

PASSWORD = "correct horse"
_hashed = cache(auth.hash_password)


def create_user(instance, username, *roles):
    """Make a user, and give a token of theirs. The command would take a second for each."""
    with Store.open(instance.settings) as store, store.write() as tx:
        registry = auth.UserManager(tx, "a test", datetime.now(UTC))
        for role in roles:
            registry.create_role(role)
        registry.create_user(User(username=username, roles=list(roles), created_at=registry.now), _hashed(PASSWORD))
        return registry.create_token(username, TokenKind.API, None)


class WebClient:
    """A path with no slash at its start is below /api/v2."""

    def __init__(self, instance, token=None):
        self.base, self.session = f"http://127.0.0.1:{instance.port}", requests.Session()
        self.session.trust_env = False
        self.token = token
        if token:
            self.session.headers["Authorization"] = f"Bearer {token}"

    def send(self, method, path, body=None, **more):
        url = self.base + (path if path.startswith("/") else f"/api/v2/{path}")
        return self.session.request(method, url, json=body, timeout=WAIT_TIMEOUT, allow_redirects=False, **more)

    def call(self, method, path, body=None, *, status=None, **params):
        answer = self.send(method, path, body, params=params)
        assert answer.status_code == status if status else answer.ok, f"{answer.status_code}: {answer.text}"
        return answer.json() if answer.content else None

    def get(self, path, **params):
        return self.call("GET", path, **params)

    def post(self, path, body, **params):
        return self.call("POST", path, body, **params)

    def patch(self, path, body, **params):
        return self.call("PATCH", path, body, **params)
