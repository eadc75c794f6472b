"""HttpOperator, HttpSensor and the HTTP triggers."""

from __future__ import annotations

import asyncio
import inspect
import io
import pkgutil
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from windward.async_utils import to_daemon_thread
from windward.operators.http.hooks import HttpHook, checked_options
from windward.protocol import values
from windward.protocol.stored_names import stored_name
from windward.sdk.arguments import as_list, is_deferrable
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.definitions.sensors import BaseSensorOperator
from windward.sdk.exceptions import AirflowException
from windward.sdk.execution.callables import determine_kwargs
from windward.sdk.execution.context import Context
from windward.sdk.triggers import BaseEventTrigger, BaseTrigger, TriggerEvent

if TYPE_CHECKING:
    from requests import Response

_RESPONSE_FIELDS = ("status_code", "reason", "url", "encoding", "elapsed")
_PAGE_FIELDS = ("endpoint", "data", "headers", "extra_options", "request_kwargs")


class HttpTrigger(BaseTrigger):
    """Sends one request. Its event has the response, in the form that `deserialize_response` reads."""

    def __init__(
        self,
        http_conn_id: str | None = "http_default",
        auth_type: Any = None,
        method: str = "POST",
        endpoint: str | None = None,
        headers: Mapping[str, Any] | None = None,
        data: Any = None,
        extra_options: Mapping[str, Any] | None = None,
        request_kwargs: Mapping[str, Any] | None = None,
        hook_params: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.http_conn_id = http_conn_id
        self.auth_type = f"{auth_type.__module__}.{auth_type.__qualname__}" if callable(auth_type) else auth_type
        self.method = method
        self.endpoint = endpoint
        self.headers = headers
        self.data = data
        self.extra_options = extra_options
        self.request_kwargs = request_kwargs
        self.hook_params = hook_params

    def serialize(self) -> tuple[str, dict[str, Any]]:
        # The arguments are those of the nearest built-in class, since a subclass may not store its own.
        built_in = next(cls for cls in type(self).__mro__ if cls.__module__ == __name__)
        arguments = {name: getattr(self, name) for name in inspect.signature(built_in).parameters}
        return stored_name(type(self), "."), arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            response = await to_daemon_thread(lambda: serialize_response(self._request()))
            event = {"status": "success", "response": response}
        except Exception as error:
            event = {"status": "error", "message": str(error)}
        yield TriggerEvent(event)

    def _request(self) -> Response:
        auth_type = self.auth_type and pkgutil.resolve_name(self.auth_type)
        hook = HttpHook(self.method, self.http_conn_id, auth_type, **(self.hook_params or {}))
        return hook.run(self.endpoint, self.data, self.headers, self.extra_options, **(self.request_kwargs or {}))


class HttpSensorTrigger(HttpTrigger):
    """Repeats a request until the response is not a 404."""

    def __init__(
        self,
        endpoint: str | None = None,
        http_conn_id: str | None = "http_default",
        method: str = "GET",
        data: Any = None,
        headers: Mapping[str, Any] | None = None,
        extra_options: Mapping[str, Any] | None = None,
        poke_interval: float = 5.0,
    ) -> None:
        super().__init__(http_conn_id, None, method, endpoint, headers, data, extra_options)
        self.poke_interval = poke_interval

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while True:
            try:
                await to_daemon_thread(self._request)
                break
            except AirflowException as error:
                if not str(error).startswith("404"):
                    raise
            await asyncio.sleep(self.poke_interval)
        yield TriggerEvent(True)


class HttpEventTrigger(HttpTrigger, BaseEventTrigger):
    """Repeats a request until the async function at `response_check_path` accepts the response."""

    def __init__(
        self,
        response_check_path: str,
        http_conn_id: str | None = "http_default",
        auth_type: Any = None,
        method: str = "GET",
        endpoint: str | None = None,
        headers: Mapping[str, Any] | None = None,
        data: Any = None,
        extra_options: Mapping[str, Any] | None = None,
        poll_interval: float = 60.0,
        max_consecutive_failures: int = 10,
    ) -> None:
        super().__init__(http_conn_id, auth_type, method, endpoint, headers, data, extra_options)
        self.response_check_path = response_check_path
        self.poll_interval, self.max_consecutive_failures = poll_interval, max_consecutive_failures

    async def run(self) -> AsyncIterator[TriggerEvent]:
        check, failures = pkgutil.resolve_name(self.response_check_path), 0
        if not inspect.iscoroutinefunction(check):
            raise TypeError(f"{self.response_check_path} checks a response, so it must be `async def`.")
        while True:
            try:
                response = await to_daemon_thread(self._request)
                # The check may have an `asset_state_store` parameter, and then gets None.
                if await check(response, **determine_kwargs(check, [response], {"asset_state_store": None})):
                    break
                failures = 0
            except Exception as error:
                failures += 1
                if failures >= self.max_consecutive_failures:
                    raise
                self.log.warning("Poll failed, %d of %d in a row: %r", failures, self.max_consecutive_failures, error)
            await asyncio.sleep(self.poll_interval)
        yield TriggerEvent({"status": "success", "response": serialize_response(response)})


def serialize_response(response: Response) -> dict[str, Any]:
    """Convert a response to plain data that a trigger's event can hold."""
    fields = {name: getattr(response, name) for name in (*_RESPONSE_FIELDS, "content")}
    return fields | {"headers": dict(response.headers), "cookies": response.cookies.get_dict()}


def deserialize_response(fields: Mapping[str, Any]) -> Response:
    """Rebuild a response from the result of `serialize_response`."""
    import requests

    response = requests.Response()
    for name in _RESPONSE_FIELDS:
        setattr(response, name, fields[name])
    response.raw = io.BytesIO(fields["content"])
    response.headers.update(fields["headers"])
    response.cookies.update(fields["cookies"])
    return response


class _BaseHttpOperator(BaseOperator):
    def __init__(
        self,
        *,
        http_conn_id: str | None = "http_default",
        headers: Mapping[str, Any] | None = None,
        extra_options: Mapping[str, Any] | None = None,
        request_kwargs: Mapping[str, Any] | None = None,
        response_check: Callable[..., Any] | None = None,
        tcp_keep_alive: bool = True,
        tcp_keep_alive_idle: int = 120,
        tcp_keep_alive_count: int = 20,
        tcp_keep_alive_interval: int = 30,
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        checked_options(extra_options)
        self.http_conn_id = http_conn_id
        self.headers = headers or {}
        self.extra_options = extra_options or {}
        self.request_kwargs = request_kwargs or {}
        self.response_check = response_check
        self.tcp_keep_alive = tcp_keep_alive
        self.tcp_keep_alive_idle = tcp_keep_alive_idle
        self.tcp_keep_alive_count = tcp_keep_alive_count
        self.tcp_keep_alive_interval = tcp_keep_alive_interval
        self.deferrable = is_deferrable(deferrable)


class HttpOperator(_BaseHttpOperator):
    """Sends an HTTP request. The result is the response's text, or what `response_filter` returns for the response.

    `pagination_function` returns the next page's changes to the first request, or None after the last page. With it,
    `response_check` and `response_filter` receive the list of all responses.
    """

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
        pagination_function: Callable[[Response], Mapping[str, Any] | None] | None = None,
        response_filter: Callable[..., Any] | None = None,
        log_response: bool = False,
        auth_type: Any = None,
        warn_on_non_idempotent: bool = True,
        retry_args: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.endpoint = endpoint
        self.method = method
        self.data = data or {}
        self.pagination_function = pagination_function
        self.response_filter = response_filter
        self.log_response = log_response
        self.auth_type = auth_type
        self.warn_on_non_idempotent = warn_on_non_idempotent
        self.retry_args = retry_args

    @property
    def hook(self) -> HttpHook:
        return HttpHook(self.method, getattr(self, self.conn_id_field), self.auth_type, **_keep_alive_arguments(self))

    def execute(self, context: Context) -> Any:
        if self.deferrable:
            if reason := self._reason_not_to_defer():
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
        pages, response = [*earlier, event["response"]], deserialize_response(event["response"])
        if not self.pagination_function:
            return self.process_response(context, response)
        if changes := self.pagination_function(response):
            self._defer(self._request(changes), pages)
        return self.process_response(context, list(map(deserialize_response, pages)))

    def process_response(self, context: Context, response: Response | list[Response]) -> Any:
        """Log, check and filter the response, and return the task's result."""

        def text() -> str | list[str]:
            return [page.text for page in response] if isinstance(response, list) else response.text

        if self.log_response:
            self.log.info("Got: %s", text())
        if self.response_check and not _call_with_response(self.response_check, response, context):
            raise AirflowException(f"response_check rejected the answer from {self.endpoint or self.http_conn_id}.")
        return _call_with_response(self.response_filter, response, context) if self.response_filter else text()

    def _request(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := changes.keys() - _PAGE_FIELDS:
            fix = f"It can change: {', '.join(_PAGE_FIELDS)}."
            raise AirflowException(f"pagination_function gave {unknown.pop()!r}. {fix}")
        return {name: _merge(getattr(self, name), changes.get(name)) for name in _PAGE_FIELDS}

    def _send(self, request: Mapping[str, Any]) -> Response:
        arguments = [request[name] for name in ("endpoint", "data", "headers", "extra_options")]
        if self.retry_args:
            return self.hook.run_with_advanced_retry(self.retry_args, *arguments, **request["request_kwargs"])
        return self.hook.run(*arguments, **request["request_kwargs"])

    def _reason_not_to_defer(self) -> str | None:
        """Return the reason why a trigger cannot send this request, if there is one."""
        if self.retry_args:
            return "retry_args work only in the task"
        # A trigger can import requests and its add-ons, but not the DAG's file.
        if self.auth_type and not getattr(self.auth_type, "__module__", "").startswith("requests"):
            return "this auth_type works only in the task"
        if type(self.hook) is not HttpHook:
            return f"{type(self.hook).__name__} works only in the task"
        return None if _is_serializable(self._request({})) else "the request holds objects that cannot be stored"

    def _defer(self, request: Mapping[str, Any], earlier: list[Any]) -> None:
        conn_id = getattr(self, self.conn_id_field)
        trigger = HttpTrigger(conn_id, self.auth_type, self.method, hook_params=_keep_alive_arguments(self), **request)
        self.defer(trigger=trigger, method_name="execute_complete", kwargs={"earlier": earlier})


class HttpSensor(_BaseHttpOperator, BaseSensorOperator):
    """Waits until a request succeeds and passes `response_check`.

    The statuses in `response_error_codes_allowlist`, by default 404, mean to keep waiting. Other errors fail the task.
    """

    template_fields: Collection[str] = ("endpoint", "request_params", "headers", "http_conn_id")

    def __init__(
        self,
        *,
        endpoint: str,
        method: str = "GET",
        request_params: Any = None,
        response_error_codes_allowlist: Collection[str | int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        statuses = ["404"] if response_error_codes_allowlist is None else response_error_codes_allowlist
        self.endpoint = endpoint
        self.method = method
        self.request_params = request_params or {}
        self.response_error_codes_allowlist = [str(status) for status in as_list(statuses)]

    def poke(self, context: Context) -> Any:
        hook = HttpHook(self.method, self.http_conn_id, **_keep_alive_arguments(self))
        try:
            response = hook.run(
                self.endpoint, self.request_params, self.headers, self.extra_options, **self.request_kwargs
            )
        except AirflowException as error:
            if str(error).startswith(tuple(self.response_error_codes_allowlist)):
                return False
            raise
        return _call_with_response(self.response_check, response, context) if self.response_check else True


def _keep_alive_arguments(task: BaseOperator) -> dict[str, Any]:
    names = ("tcp_keep_alive", "tcp_keep_alive_idle", "tcp_keep_alive_count", "tcp_keep_alive_interval")
    return {name: getattr(task, name) for name in names}


def _call_with_response(function: Callable[..., Any], response: object, context: Context) -> Any:
    """Call a user's function with the response, and with the context keys that its signature names."""
    return function(response, **determine_kwargs(function, [response], context))


def _is_serializable(value: object) -> bool:
    try:
        values.encode(value)
    except values.UnencodableError:
        return False
    return True


def _merge(old: Any, new: Any) -> Any:
    """Apply a page's changes to one field of the request. Dicts are merged at every depth."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: _merge(old.get(key), value) if value else value for key, value in new.items()}}
    return old if new is None else new
