from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from windward.operators.http import targets
from windward.operators.http.errors import HttpErrorException
from windward.sdk.connections import BaseHook, Connection

if TYPE_CHECKING:
    import requests

MAX_LOGGED_BODY = 10_000


class HttpHook(BaseHook):
    """Sends requests to a connection's host, and gives the responses of `requests`."""

    conn_name_attr = "http_conn_id"
    default_conn_name = "http_default"
    conn_type = "http"
    hook_name = "HTTP"
    default_host = ""
    default_headers: Mapping[str, str] = {}

    def __init__(
        self,
        method: str = "POST",
        http_conn_id: str | None = default_conn_name,
        auth_type: Any = None,
        tcp_keep_alive: bool = True,
        tcp_keep_alive_idle: int = 120,
        tcp_keep_alive_count: int = 20,
        tcp_keep_alive_interval: int = 30,
        adapter: requests.adapters.BaseAdapter | None = None,
    ) -> None:
        """`auth_type` is called with the connection's login and password. With no connection, endpoints are URLs."""
        super().__init__()
        self.method = method.upper()
        self.http_conn_id = http_conn_id
        self.auth_type = auth_type
        self.tcp_keep_alive = tcp_keep_alive
        self.keep_alive_idle = tcp_keep_alive_idle
        self.keep_alive_count = tcp_keep_alive_count
        self.keep_alive_interval = tcp_keep_alive_interval
        self.adapter = adapter
        self.base_url = ""
        self.merged_extra: dict[str, Any] = {}

    def get_conn(
        self, headers: Mapping[str, Any] | None = None, extra_options: Mapping[str, Any] | None = None
    ) -> requests.Session:
        from requests.auth import HTTPBasicAuth

        from windward.operators.http.sessions import KeepAliveAdapter, Session

        connection, session = self._connection(), Session()
        self.base_url = targets.base_url_of(connection, self.default_host) or self.base_url
        own_headers, options = targets.headers_and_options(connection)
        self.merged_extra = options | targets.checked_options(extra_options)
        for name in self.merged_extra.keys() & {"cert", "max_redirects", "proxies", "stream", "trust_env", "verify"}:
            setattr(session, name, self.merged_extra[name])
        session.private_headers = list(own_headers)
        session.headers.update({**self.default_headers, **own_headers, **(headers or {})})
        if connection.login:
            session.auth = (self.auth_type or HTTPBasicAuth)(connection.login, connection.password or "")
        elif self.auth_type:
            session.auth = self.auth_type()
        timing = (self.keep_alive_idle, self.keep_alive_count, self.keep_alive_interval)
        if adapter := self.adapter or (self.tcp_keep_alive and KeepAliveAdapter(*timing)):
            for scheme in {"http", "https", self.base_url.partition("://")[0] or "http"}:
                session.mount(f"{scheme}://", adapter)
        return session

    def run(
        self,
        endpoint: str | None = None,
        data: Any = None,
        headers: Mapping[str, Any] | None = None,
        extra_options: Mapping[str, Any] | None = None,
        **request_kwargs: Any,
    ) -> requests.Response:
        """`data` is the query of a GET or a HEAD, and else the body. Further arguments go to `requests.Request`."""
        import requests

        # Subclasses override get_conn with `headers` alone, so the options go to run_and_check instead.
        session, url = self.get_conn(headers), self.url_from_endpoint(endpoint)
        if data is not None and self.method in ("GET", "HEAD"):
            request_kwargs["params"] = {**request_kwargs["params"], **data} if "params" in request_kwargs else data
        elif data is not None:
            request_kwargs["data"] = data
        request = requests.Request(self.method, url, headers=headers, **request_kwargs)
        self.log.info("Sending: %s %s", self.method, url.partition("?")[0])
        return self.run_and_check(session, session.prepare_request(request), extra_options)

    def run_and_check(
        self,
        session: requests.Session,
        prepped_request: requests.PreparedRequest,
        extra_options: Mapping[str, Any] | None,
    ) -> requests.Response:
        options = self.merged_extra | targets.checked_options(extra_options)
        session.trust_env = options.get("trust_env", session.trust_env)
        session.max_redirects = options.get("max_redirects", session.max_redirects)
        # The environment's CA bundle would win over `verify=False` on a subclass's own session.
        verify = options.get("verify", None if session.verify is True else session.verify)
        settings = session.merge_environment_settings(
            prepped_request.url, dict(options.get("proxies") or {}), options.get("stream"), verify, options.get("cert")
        )
        response = session.send(
            prepped_request,
            timeout=options.get("timeout"),
            allow_redirects=options.get("allow_redirects", True),
            **settings,
        )
        if options.get("check_response", True):
            self.check_response(response)
        return response

    def check_response(self, response: requests.Response) -> None:
        import requests

        if not response.ok:
            # Masking comes later, and would miss a secret that a cut had split.
            body = response.text if len(response.text) <= MAX_LOGGED_BODY else f"{len(response.text):,} characters"
            self.log.error("The server answered %s: %s", response.status_code, body)
            # DAGs read the status from the start of this message, so it has Airflow's form.
            error = HttpErrorException(f"{response.status_code}:{response.reason}")
            error.add_note(f"This is the answer to {response.request.method} {response.url.partition('?')[0]}")
            # Not the error of raise_for_status(), whose text has the URL's query, which can hold a token.
            raise error from requests.HTTPError(f"{response.status_code} {response.reason}", response=response)

    def run_with_advanced_retry(self, _retry_args: Mapping[str, Any], *args: Any, **kwargs: Any) -> requests.Response:
        """`run`, under a `tenacity.Retrying` with these arguments."""
        import tenacity

        return tenacity.Retrying(**_retry_args)(self.run, *args, **kwargs)

    def url_from_endpoint(self, endpoint: str | None) -> str:
        self.base_url = self.base_url or targets.base_url_of(self._connection(), self.default_host)
        return targets.url_of(self.base_url, endpoint, self.http_conn_id)

    def test_connection(self) -> tuple[bool, str]:
        try:
            self.run()
        except Exception as error:
            return False, str(error)
        return True, "The connection works."

    def _connection(self) -> Connection:
        return self.get_connection(self.http_conn_id) if self.http_conn_id else Connection()
