"""HttpHook and HttpAsyncHook, and how they read a connection."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from windward.model.connections import HTTP_OPTION_ALIASES, HTTP_OPTIONS
from windward.model.errors import suggestion
from windward.sdk.exceptions import AirflowException, InvalidArgumentError
from windward.sdk.execution.variables_and_connections import BaseHook, Connection, try_connecting
from windward.sdk.extensions import import_required

if TYPE_CHECKING:
    import requests

MAX_LOGGED_BODY = 10_000
_ASYNC_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


class HttpErrorException(AirflowException):
    """The server answered with a status of 400 or more."""


class HttpMethodException(AirflowException):
    """`HttpAsyncHook` was given a method that it cannot send."""


class HttpSrvLookupException(AirflowException):
    """A connection's host could not be found from its SRV record."""


def base_url_of(connection: Connection, default_host: str = "") -> str:
    """Return the base URL that a connection's host, schema and port describe, or an empty string if it has no host."""
    host, schema = connection.host or default_host, connection.schema or ""
    scheme, separator, rest = host.rpartition("://")
    address, slash, path = rest.partition("/")
    if not separator:
        # Written as a URI, https://example.com/v1 has its scheme in the type, and its path in the schema.
        is_scheme = schema.lower().partition("+")[0] in ("http", "https")
        scheme = "https" if connection.conn_type == "https" else "http"
        if is_scheme:
            scheme = schema
        elif schema:
            slash, path = "/", f"{path}/{schema}".strip("/")
    if address.count(":") > 1 and "[" not in address and "@" not in address:
        address = f"[{address}]"
    port = f":{connection.port}" if connection.port and not address.endswith(f":{connection.port}") else ""
    return f"{scheme}://{address}{port}{slash}{path}" if address else ""


def url_of(base_url: str, endpoint: str | None, conn_id: str | None) -> str:
    """Join a base URL and an endpoint, which cannot replace the host and so take the connection's login elsewhere."""
    endpoint = endpoint or ""
    if base_url:
        needs_slash = endpoint and not base_url.endswith("/") and not endpoint.startswith("/")
        return f"{base_url}/{endpoint}" if needs_slash else base_url + endpoint
    if not endpoint:
        raise AirflowException(f"Connection {conn_id!r} has no host. Give it one, or make the endpoint a whole URL.")
    return endpoint if "://" in endpoint else f"http://{endpoint}"


def headers_and_options(connection: Connection) -> tuple[dict[str, str], dict[str, Any]]:
    """Split a connection's extra into request headers and request options."""
    headers, options = {}, {}
    for name, value in connection.extra_dejson.items():
        if name.startswith("srv_"):
            raise HttpSrvLookupException(
                f"Connection {connection.conn_id!r} has {name}, but SRV look-ups are not built in. "
                "Install apache-airflow-providers-http, or name the host itself."
            )
        if is_option(name):
            options[name] = _parse_option(value)
        elif value is not None:
            headers[name] = value if isinstance(value, str) else json.dumps(value)
    return headers, checked_options(options)


def is_option(name: str) -> bool:
    """Return whether a key of a connection's extra is a request option, and not a header."""
    return name in HTTP_OPTIONS or name in HTTP_OPTION_ALIASES


def checked_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Validate `extra_options`, and return them with the names and types that requests expects."""
    options = {HTTP_OPTION_ALIASES.get(name, name): value for name, value in (given or {}).items()}
    if unknown := options.keys() - HTTP_OPTIONS:
        name = min(unknown)
        fix = suggestion(name, HTTP_OPTIONS, f"Use one of: {', '.join(HTTP_OPTIONS)}.")
        raise InvalidArgumentError(f"extra_options has the unknown option {name!r}. {fix}")
    if isinstance(options.get("proxies"), str):
        options["proxies"] = dict.fromkeys(["http", "https"], options["proxies"])
    # JSON has no tuples, and requests takes no lists.
    return {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}


class HttpHook(BaseHook):
    """Sends HTTP requests to a connection's host, with the requests library.

    `auth_type` is called with the connection's login and password. With no connection, endpoints are whole URLs.
    """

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
        """Return a session with the connection's headers, options and login."""
        from requests.auth import HTTPBasicAuth

        from windward.operators.http.sessions import KeepAliveAdapter, Session

        connection, session = self._connection(), Session()
        self.base_url = base_url_of(connection, self.default_host) or self.base_url
        connection_headers, options = headers_and_options(connection)
        self.merged_extra = options | checked_options(extra_options)
        for name in self.merged_extra.keys() & {"cert", "max_redirects", "proxies", "stream", "trust_env", "verify"}:
            setattr(session, name, self.merged_extra[name])
        session.private_headers = list(connection_headers)
        session.headers.update({**self.default_headers, **connection_headers, **(headers or {})})
        if connection.login:
            session.auth = (self.auth_type or HTTPBasicAuth)(connection.login, connection.password or "")
        elif self.auth_type:
            session.auth = self.auth_type()
        timing = (self.keep_alive_idle, self.keep_alive_count, self.keep_alive_interval)
        adapter = self.adapter or (self.tcp_keep_alive and KeepAliveAdapter(*timing))
        if adapter:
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
        """Send a request. `data` is the query of a GET or HEAD, or else the body. The rest go to `requests.Request`."""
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
        """Send a prepared request, and check its status unless the option `check_response` is false."""
        options = self.merged_extra | checked_options(extra_options)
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
        """Raise HttpErrorException if the status is 400 or more."""
        import requests

        if not response.ok:
            # Do not truncate: masking comes later, and would miss a secret that was cut in two.
            body = response.text if len(response.text) <= MAX_LOGGED_BODY else f"{len(response.text):,} characters"
            self.log.error("The server answered %s: %s", response.status_code, body)
            # DAGs read the status from the start of this message, so it has Airflow's form.
            error = HttpErrorException(f"{response.status_code}:{response.reason}")
            error.add_note(f"This is the answer to {response.request.method} {response.url.partition('?')[0]}")
            # Not the error of raise_for_status(), whose text has the URL's query, which can hold a token.
            raise error from requests.HTTPError(f"{response.status_code} {response.reason}", response=response)

    def run_with_advanced_retry(self, _retry_args: Mapping[str, Any], *args: Any, **kwargs: Any) -> requests.Response:
        """Call `run` under a `tenacity.Retrying` that is built from `_retry_args`."""
        import tenacity

        return tenacity.Retrying(**_retry_args)(self.run, *args, **kwargs)

    def url_from_endpoint(self, endpoint: str | None) -> str:
        self.base_url = self.base_url or base_url_of(self._connection(), self.default_host)
        return url_of(self.base_url, endpoint, self.http_conn_id)

    def test_connection(self) -> tuple[bool, str]:
        return try_connecting(self.run)

    def _connection(self) -> Connection:
        return self.get_connection(self.http_conn_id) if self.http_conn_id else Connection()


class HttpAsyncHook(BaseHook):
    """Sends HTTP requests from a trigger, with aiohttp, which must be installed.

    A request that gets a status of 500 or more is sent up to `retry_limit` times.
    """

    conn_name_attr = "http_conn_id"
    default_conn_name = "http_default"
    conn_type = "http"
    hook_name = "HTTP"

    def __init__(
        self,
        method: str = "POST",
        http_conn_id: str | None = default_conn_name,
        auth_type: Any = None,
        retry_limit: int = 3,
        retry_delay: float = 1.0,
    ) -> None:
        super().__init__()
        if retry_limit < 1:
            raise ValueError(f"retry_limit is {retry_limit}. Use 1 or more.")
        self.method = method.upper()
        self.http_conn_id = http_conn_id
        self.auth_type = auth_type
        self.retry_limit = retry_limit
        self.retry_delay = retry_delay

    async def run(
        self,
        session: Any = None,
        endpoint: str | None = None,
        data: Any = None,
        json: Any = None,
        headers: Mapping[str, Any] | None = None,
        extra_options: Mapping[str, Any] | None = None,
    ) -> Any:
        """Send a request and return its response. Without a `session`, the body has already been read."""
        if self.method not in _ASYNC_METHODS:
            raise HttpMethodException(
                f"HttpAsyncHook cannot send {self.method!r}. Use one of: {', '.join(_ASYNC_METHODS)}."
            )
        aiohttp = import_required("aiohttp", "HttpAsyncHook")
        connection = await self.aget_connection(self.http_conn_id) if self.http_conn_id else Connection()
        url = url_of(base_url_of(connection), endpoint, self.http_conn_id)
        connection_headers, options = headers_and_options(connection)
        extra = dict(extra_options or {})
        options |= checked_options({name: extra.pop(name) for name in list(extra) if is_option(name)})
        request = _request_options(aiohttp, options, url) | extra
        request |= {"params" if self.method in ("GET", "HEAD") else "data": data, "json": json}
        request["headers"] = {**connection_headers, **(headers or {})}
        if connection_headers:
            drop_headers = _drop_headers_on_redirect(list(connection_headers))
            request["middlewares"] = [drop_headers, *request.get("middlewares", ())]
        if connection.login:
            request["auth"] = (self.auth_type or aiohttp.BasicAuth)(connection.login, connection.password or "")
        if session:
            return await self._send(session, url, request, options.get("check_response", True))
        async with aiohttp.ClientSession(trust_env=options.get("trust_env", True)) as new_session:
            response = await self._send(new_session, url, request, options.get("check_response", True))
            await response.read()
            return response

    async def _send(self, session: Any, url: str, request: Mapping[str, Any], check: bool) -> Any:
        for attempts_left in reversed(range(self.retry_limit)):
            response = await session.request(self.method, url, **request)
            if response.ok or not check:
                return response
            response.release()
            if response.status < 500 or not attempts_left:
                break
            self.log.warning("The server answered %s. Trying again in %g s.", response.status, self.retry_delay)
            await asyncio.sleep(self.retry_delay)
        try:
            return response.raise_for_status()
        except import_required("aiohttp", "HttpAsyncHook").ClientResponseError as cause:
            error = HttpErrorException(f"{response.status}:{response.reason}")
            # The cause's message has the whole URL, whose query can hold a token.
            cause.request_info = cause.request_info._replace(
                real_url=response.real_url.with_query(None).with_user(None)
            )
            raise error from cause


def _parse_option(value: Any) -> Any:
    """Parse an option's value as JSON if possible, since every extra of a connection URI is a string."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return value


def _request_options(aiohttp: Any, options: Mapping[str, Any], url: str) -> dict[str, Any]:
    """Translate request options from the names of requests to those of aiohttp."""
    import ssl

    translated = {name: options[name] for name in ("allow_redirects", "max_redirects") if name in options}
    if timeout := options.get("timeout"):
        translated["timeout"] = aiohttp.ClientTimeout(total=timeout) if isinstance(timeout, int | float) else timeout
    if proxies := options.get("proxies"):
        translated["proxy"] = proxies.get(url.partition("://")[0])
    verify, cert = options.get("verify", True), options.get("cert")
    if cert or verify is not True:
        translated["ssl"] = context = ssl.create_default_context(cafile=verify if isinstance(verify, str) else None)
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if cert:
            context.load_cert_chain(*([cert] if isinstance(cert, str) else cert))
    return translated


def _drop_headers_on_redirect(names: list[str]) -> Any:
    """Return an aiohttp middleware that drops the named headers after a redirect to another host."""
    origins = []

    async def middleware(request: Any, send: Any) -> Any:
        origins.append(request.url.origin())
        if origins[-1] != origins[0]:
            for name in names:
                request.headers.popall(name, None)
        return await send(request)

    return middleware
