from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from windward.operators.http import triggers
from windward.operators.http.hook import HttpHook
from windward.operators.http.targets import checked_options
from windward.protocol import values
from windward.sdk.arguments import is_deferrable
from windward.sdk.calling import determine_kwargs
from windward.sdk.context import Context
from windward.sdk.exceptions import AirflowException
from windward.sdk.operator import BaseOperator

if TYPE_CHECKING:
    from requests import Response

_PAGE_FIELDS = ("endpoint", "data", "headers", "extra_options", "request_kwargs")


class HttpOperator(BaseOperator):
    """Makes a request. The result is the response's text, or what `response_filter` makes of the response."""

    conn_id_field = "http_conn_id"
    template_fields: Collection[str] = ("endpoint", "data", "headers", "http_conn_id")
    template_fields_renderers: Mapping[str, str] = {"headers": "json", "data": "py"}
    ui_color = "#f4a460"

    def __init__(
        self,
        *,
        endpoint: str | None = None,
        method: str = "POST",
        data: Any = None,
        headers: Mapping[str, Any] | None = None,
        pagination_function: Callable[[Response], Mapping[str, Any] | None] | None = None,
        response_check: Callable[..., object] | None = None,
        response_filter: Callable[..., Any] | None = None,
        extra_options: Mapping[str, Any] | None = None,
        request_kwargs: Mapping[str, Any] | None = None,
        http_conn_id: str | None = "http_default",
        log_response: bool = False,
        auth_type: Any = None,
        tcp_keep_alive: bool = True,
        tcp_keep_alive_idle: int = 120,
        tcp_keep_alive_count: int = 20,
        tcp_keep_alive_interval: int = 30,
        deferrable: bool | None = None,
        warn_on_non_idempotent: bool = True,
        retry_args: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """`pagination_function` gives what the next request changes in the first one, or None after the last page.

        With it, `response_check` and `response_filter` get the list of all the responses.
        """
        super().__init__(**kwargs)
        checked_options(extra_options)
        self.endpoint = endpoint
        self.method = method
        self.data = data or {}
        self.headers = headers or {}
        self.pagination_function = pagination_function
        self.response_check = response_check
        self.response_filter = response_filter
        self.extra_options = extra_options or {}
        self.request_kwargs = request_kwargs or {}
        self.http_conn_id = http_conn_id
        self.log_response = log_response
        self.auth_type = auth_type
        self.tcp_keep_alive = tcp_keep_alive
        self.tcp_keep_alive_idle = tcp_keep_alive_idle
        self.tcp_keep_alive_count = tcp_keep_alive_count
        self.tcp_keep_alive_interval = tcp_keep_alive_interval
        self.deferrable = is_deferrable(deferrable)
        self.warn_on_non_idempotent = warn_on_non_idempotent
        self.retry_args = retry_args

    @property
    def hook(self) -> HttpHook:
        return HttpHook(self.method, getattr(self, self.conn_id_field), self.auth_type, **keep_alive(self))

    def execute(self, context: Context) -> Any:
        if self.deferrable:
            if reason := self._reason_to_stay():
                self.log.info("Not deferring: %s.", reason)
            else:
                if self.warn_on_non_idempotent and self.method.upper() in ("POST", "PATCH"):
                    self.log.warning("A deferred %s is sent again if Windward restarts meanwhile.", self.method)
                self._defer(self._request({}), [])
        return self.execute_sync(context)

    def execute_sync(self, context: Context) -> Any:
        responses = [self._send(self._request({}))]
        while self.pagination_function and (changes := self.pagination_function(responses[-1])):
            responses.append(self._send(self._request(changes)))
        return self.process_response(context, responses if self.pagination_function else responses[0])

    def execute_complete(self, context: Context, event: Mapping[str, Any], earlier: Sequence[Any] = ()) -> Any:
        if event["status"] != "success":
            raise AirflowException(event["message"])
        pages, response = [*earlier, event["response"]], triggers.unpacked(event["response"])
        if not self.pagination_function:
            return self.process_response(context, response)
        if changes := self.pagination_function(response):
            self._defer(self._request(changes), pages)
        return self.process_response(context, list(map(triggers.unpacked, pages)))

    def process_response(self, context: Context, response: Response | list[Response]) -> Any:
        def text() -> str | list[str]:
            return [each.text for each in response] if isinstance(response, list) else response.text

        if self.log_response:
            self.log.info("Got: %s", text())
        if self.response_check and not given_response(self.response_check, response, context):
            raise AirflowException(f"response_check rejected the answer from {self.endpoint or self.http_conn_id}.")
        return given_response(self.response_filter, response, context) if self.response_filter else text()

    def _request(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        for name in changes.keys() - _PAGE_FIELDS:
            raise AirflowException(f"pagination_function gave {name!r}. It can change: {', '.join(_PAGE_FIELDS)}.")
        return {name: _changed(getattr(self, name), changes.get(name)) for name in _PAGE_FIELDS}

    def _send(self, request: Mapping[str, Any]) -> Response:
        arguments = [request[name] for name in ("endpoint", "data", "headers", "extra_options")]
        if self.retry_args:
            return self.hook.run_with_advanced_retry(self.retry_args, *arguments, **request["request_kwargs"])
        return self.hook.run(*arguments, **request["request_kwargs"])

    def _reason_to_stay(self) -> str | None:
        if self.retry_args:
            return "retry_args work only in the task"
        # A trigger can import requests and its add-ons, but not the DAG's file.
        if self.auth_type and not getattr(self.auth_type, "__module__", "").startswith("requests"):
            return "this auth_type works only in the task"
        if type(self.hook) is not HttpHook:
            return f"{type(self.hook).__name__} works only in the task"
        return None if _can_be_stored(self._request({})) else "the request holds objects that cannot be stored"

    def _defer(self, request: Mapping[str, Any], earlier: list[Any]) -> None:
        conn_id = getattr(self, self.conn_id_field)
        trigger = triggers.HttpTrigger(conn_id, self.auth_type, self.method, hook_params=keep_alive(self), **request)
        self.defer(trigger=trigger, method_name="execute_complete", kwargs={"earlier": earlier})


def keep_alive(task: BaseOperator) -> dict[str, Any]:
    names = ("tcp_keep_alive", "tcp_keep_alive_idle", "tcp_keep_alive_count", "tcp_keep_alive_interval")
    return {name: getattr(task, name) for name in names}


def given_response(function: Callable[..., Any], response: object, context: Context) -> Any:
    return function(response, **determine_kwargs(function, [response], context))


def _can_be_stored(value: object) -> bool:
    try:
        values.encode(value)
    except values.UnencodableError:
        return False
    return True


def _changed(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: _changed(old.get(key), value) if value else value for key, value in new.items()}}
    return old if new is None else new
