import asyncio
from collections.abc import Mapping
from typing import Any

from windward.operators.http import targets
from windward.operators.http.errors import HttpErrorException, HttpMethodException
from windward.operators.optional import required
from windward.sdk.connections import BaseHook, Connection

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


class HttpAsyncHook(BaseHook):
    """For triggers. Takes and gives the objects of aiohttp, which must be installed."""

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
        """A request that gets a status of 500 or more is sent up to `retry_limit` times."""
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
        """With no `session`, the response comes with its body read."""
        if self.method not in _METHODS:
            raise HttpMethodException(f"HttpAsyncHook cannot send {self.method!r}. Use one of: {', '.join(_METHODS)}.")
        aiohttp = required("aiohttp", "HttpAsyncHook")
        connection = await self.aget_connection(self.http_conn_id) if self.http_conn_id else Connection()
        url = targets.url_of(targets.base_url_of(connection), endpoint, self.http_conn_id)
        own_headers, options = targets.headers_and_options(connection)
        extra = dict(extra_options or {})
        options |= targets.checked_options({name: extra.pop(name) for name in list(extra) if targets.is_option(name)})
        request = _request_options(aiohttp, options, url) | extra
        request |= {"params" if self.method in ("GET", "HEAD") else "data": data, "json": json}
        request["headers"] = {**own_headers, **(headers or {})}
        if own_headers:
            request["middlewares"] = [_keeping_at_home(list(own_headers)), *request.get("middlewares", ())]
        if connection.login:
            request["auth"] = (self.auth_type or aiohttp.BasicAuth)(connection.login, connection.password or "")
        if session:
            return await self._send(session, url, request, options.get("check_response", True))
        async with aiohttp.ClientSession(trust_env=options.get("trust_env", True)) as own:
            response = await self._send(own, url, request, options.get("check_response", True))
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
        except required("aiohttp", "HttpAsyncHook").ClientResponseError as cause:
            error = HttpErrorException(f"{response.status}:{response.reason}")
            # Its own text has the whole URL, whose query can hold a token.
            cause.request_info = cause.request_info._replace(
                real_url=response.real_url.with_query(None).with_user(None)
            )
            raise error from cause


def _request_options(aiohttp: Any, options: Mapping[str, Any], url: str) -> dict[str, Any]:
    import ssl

    found = {name: options[name] for name in ("allow_redirects", "max_redirects") if name in options}
    if timeout := options.get("timeout"):
        found["timeout"] = aiohttp.ClientTimeout(total=timeout) if isinstance(timeout, int | float) else timeout
    if proxies := options.get("proxies"):
        found["proxy"] = proxies.get(url.partition("://")[0])
    verify, cert = options.get("verify", True), options.get("cert")
    if cert or verify is not True:
        found["ssl"] = context = ssl.create_default_context(cafile=verify if isinstance(verify, str) else None)
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if cert:
            context.load_cert_chain(*([cert] if isinstance(cert, str) else cert))
    return found


def _keeping_at_home(names: list[str]) -> Any:
    """A middleware that keeps a connection's headers from following a redirect to another host."""
    origins = []

    async def middleware(request: Any, send: Any) -> Any:
        origins.append(request.url.origin())
        for name in names if origins[-1] != origins[0] else ():
            request.headers.popall(name, None)
        return await send(request)

    return middleware
