"""Requests that are made while their task is deferred."""

from __future__ import annotations

import asyncio
import inspect
import io
import pkgutil
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any

from windward.operators.blocking import in_own_thread
from windward.operators.http.hook import HttpHook
from windward.protocol.stored_names import stored_name
from windward.sdk.calling import determine_kwargs
from windward.sdk.exceptions import AirflowException
from windward.sdk.triggers import BaseEventTrigger, BaseTrigger, TriggerEvent

if TYPE_CHECKING:
    import requests

_ARGUMENTS = (
    "http_conn_id",
    "auth_type",
    "method",
    "endpoint",
    "headers",
    "data",
    "extra_options",
    "request_kwargs",
    "hook_params",
)
_RESPONSE_FIELDS = ("status_code", "reason", "url", "encoding", "elapsed")


class HttpTrigger(BaseTrigger):
    """Makes one request. Its event has the response as data, which `unpacked` turns back into one."""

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
        return stored_name(type(self), "."), {name: getattr(self, name) for name in _ARGUMENTS}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            event = {"status": "success", "response": await in_own_thread(lambda: packed(self._request()))}
        except Exception as error:
            event = {"status": "error", "message": str(error)}
        yield TriggerEvent(event)

    def _request(self) -> requests.Response:
        auth_type = self.auth_type and pkgutil.resolve_name(self.auth_type)
        hook = HttpHook(self.method, self.http_conn_id, auth_type, **(self.hook_params or {}))
        return hook.run(self.endpoint, self.data, self.headers, self.extra_options, **(self.request_kwargs or {}))


class HttpSensorTrigger(HttpTrigger):
    """Asks until the answer is not a 404."""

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

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return _serialized(self, HttpSensorTrigger)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while True:
            try:
                await in_own_thread(self._request)
                break
            except AirflowException as error:
                if not str(error).startswith("404"):
                    raise
            await asyncio.sleep(self.poke_interval)
        yield TriggerEvent(True)


class HttpEventTrigger(HttpTrigger, BaseEventTrigger):
    """Asks until the async function at `response_check_path` accepts a response."""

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

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return _serialized(self, HttpEventTrigger)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        check, failures = pkgutil.resolve_name(self.response_check_path), 0
        if not inspect.iscoroutinefunction(check):
            raise TypeError(f"{self.response_check_path} checks a response, so it must be `async def`.")
        while True:
            try:
                response = await in_own_thread(self._request)
                # A check may ask for a store, and must cope without one.
                if await check(response, **determine_kwargs(check, [response], {"asset_state_store": None})):
                    break
                failures = 0
            except Exception as error:
                if (failures := failures + 1) >= self.max_consecutive_failures:
                    raise
                self.log.warning("Poll failed, %d of %d in a row: %r", failures, self.max_consecutive_failures, error)
            await asyncio.sleep(self.poll_interval)
        yield TriggerEvent({"status": "success", "response": packed(response)})


def _serialized(trigger: HttpTrigger, kind: type) -> tuple[str, dict[str, Any]]:
    arguments = {name: getattr(trigger, name) for name in inspect.signature(kind).parameters}
    return stored_name(type(trigger), "."), arguments


def packed(response: requests.Response) -> dict[str, Any]:
    plain = {name: getattr(response, name) for name in (*_RESPONSE_FIELDS, "content")}
    return plain | {"headers": dict(response.headers), "cookies": response.cookies.get_dict()}


def unpacked(fields: Mapping[str, Any]) -> requests.Response:
    import requests

    response = requests.Response()
    for name in _RESPONSE_FIELDS:
        setattr(response, name, fields[name])
    response.raw = io.BytesIO(fields["content"])
    response.headers.update(fields["headers"])
    response.cookies.update(fields["cookies"])
    return response
