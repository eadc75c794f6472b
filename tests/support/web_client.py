"""An HTTP client for an instance's API and web UI, and a quick way to create its user."""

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
    """Create a user and return an API token. This is a second quicker than `windward users create`."""
    with Store.open(instance.settings) as store, store.write() as tx:
        users = auth.UserManager(tx, "a test", datetime.now(UTC))
        for role in roles:
            users.create_role(role)
        users.create_user(User(username=username, roles=list(roles), created_at=users.now), _hashed(PASSWORD))
        return users.create_token(username, TokenKind.API, None)


class WebClient:
    """Sends requests to an instance. A path that does not start with a slash is relative to /api/v2."""

    def __init__(self, instance, token=None):
        self.base, self.session = f"http://127.0.0.1:{instance.port}", requests.Session()
        self.session.trust_env = False
        self.token = token
        if token:
            self.session.headers["Authorization"] = f"Bearer {token}"

    def send(self, method, path, body=None, **more):
        """Send a request and return the response, whatever its status."""
        url = self.base + (path if path.startswith("/") else f"/api/v2/{path}")
        return self.session.request(method, url, json=body, timeout=WAIT_TIMEOUT, allow_redirects=False, **more)

    def call(self, method, path, body=None, *, status=None, **params):
        """Send a request and return the JSON body. The status must be `status`, or else a success."""
        response = self.send(method, path, body, params=params)
        assert response.status_code == status if status else response.ok, f"{response.status_code}: {response.text}"
        return response.json() if response.content else None

    def get(self, path, **params):
        return self.call("GET", path, **params)

    def post(self, path, body, **params):
        return self.call("POST", path, body, **params)

    def patch(self, path, body, **params):
        return self.call("PATCH", path, body, **params)
