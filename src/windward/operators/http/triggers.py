"""Requests that are made while their task is deferred."""

from __future__ import annotations

import io
import pkgutil
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any

from windward.operators.blocking import in_own_thread
from windward.operators.http.hook import HttpHook
from windward.sdk.triggers import BaseTrigger, TriggerEvent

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
        return f"{type(self).__module__}.{type(self).__name__}", {name: getattr(self, name) for name in _ARGUMENTS}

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
