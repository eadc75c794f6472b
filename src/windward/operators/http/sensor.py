from collections.abc import Callable, Collection, Mapping
from typing import Any

from windward.operators.http.hook import HttpHook
from windward.operators.http.operator import given_response, keep_alive
from windward.operators.http.targets import checked_options
from windward.sdk.arguments import as_list, is_deferrable
from windward.sdk.context import Context
from windward.sdk.exceptions import AirflowException
from windward.sdk.sensors import BaseSensorOperator


class HttpSensor(BaseSensorOperator):
    """Waits until a request succeeds and passes `response_check`. A 404 means not yet, and other errors fail it."""

    template_fields: Collection[str] = ("endpoint", "request_params", "headers", "http_conn_id")

    def __init__(
        self,
        *,
        endpoint: str,
        http_conn_id: str | None = "http_default",
        method: str = "GET",
        request_params: Any = None,
        request_kwargs: Mapping[str, Any] | None = None,
        headers: Mapping[str, Any] | None = None,
        response_error_codes_allowlist: Collection[str | int] | None = None,
        response_check: Callable[..., Any] | None = None,
        extra_options: Mapping[str, Any] | None = None,
        tcp_keep_alive: bool = True,
        tcp_keep_alive_idle: int = 120,
        tcp_keep_alive_count: int = 20,
        tcp_keep_alive_interval: int = 30,
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """`response_error_codes_allowlist` has the statuses that mean not yet, in place of 404."""
        super().__init__(**kwargs)
        checked_options(extra_options)
        statuses = ["404"] if response_error_codes_allowlist is None else response_error_codes_allowlist
        self.endpoint = endpoint
        self.http_conn_id = http_conn_id
        self.method = method
        self.request_params = request_params or {}
        self.request_kwargs = request_kwargs or {}
        self.headers = headers or {}
        self.response_error_codes_allowlist = [str(status) for status in as_list(statuses)]
        self.response_check = response_check
        self.extra_options = extra_options or {}
        self.tcp_keep_alive = tcp_keep_alive
        self.tcp_keep_alive_idle = tcp_keep_alive_idle
        self.tcp_keep_alive_count = tcp_keep_alive_count
        self.tcp_keep_alive_interval = tcp_keep_alive_interval
        self.deferrable = is_deferrable(deferrable)

    def poke(self, context: Context) -> Any:
        hook = HttpHook(self.method, self.http_conn_id, **keep_alive(self))
        try:
            response = hook.run(
                self.endpoint, self.request_params, self.headers, self.extra_options, **self.request_kwargs
            )
        except AirflowException as error:
            if str(error).startswith(tuple(self.response_error_codes_allowlist)):
                return False
            raise
        return given_response(self.response_check, response, context) if self.response_check else True
