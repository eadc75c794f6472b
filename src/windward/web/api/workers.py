"""The routes that workers call. They authenticate with a node's secret instead of a user's token."""

import logging
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from windward.model.errors import ForbiddenError, WindwardError
from windward.model.ids import digest
from windward.model.nodes import Node
from windward.model.version import VERSION
from windward.protocol import wire
from windward.protocol.task_api import MAX_XCOM_BYTES
from windward.protocol.worker_api import (
    LAUNCH_HEADER,
    PATH,
    PROTOCOL_HEADER,
    VERSION_HEADER,
    Claim,
    SyncRequest,
    TaskMessage,
    protocol_problem,
)
from windward.queries.lookups import StoreUnavailableError
from windward.web.core.context import AppState

log = logging.getLogger(__name__)

#: The limit on the body of a heartbeat or a claim, which anyone can send.
MAX_PUBLIC_BYTES = 64 << 10
#: The limit on the body of a request from the worker that holds a launch.
MAX_LAUNCH_BYTES = 2 * MAX_XCOM_BYTES


class WorkerRoutes:
    """ASGI middleware that answers workers' requests, and passes all others on to the users' routes."""

    def __init__(self, app: AppState, user_routes: ASGIApp) -> None:
        self._app, self._worker_api, self._user_routes = app, app.server.worker_api, user_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST" or not scope["path"].startswith(f"{PATH}/"):
            await self._user_routes(scope, receive, send)
            return
        status, content = await self._respond(Request(scope, receive))
        media_type = "application/msgpack" if status == 200 else "text/plain"
        await Response(content, status, {VERSION_HEADER: VERSION}, media_type)(scope, receive, send)

    async def _respond(self, request: Request) -> tuple[int, bytes | str]:
        if problem := protocol_problem(request.headers.get(PROTOCOL_HEADER)):
            return 409, problem
        try:
            return 200, msgspec.msgpack.encode(await self._dispatch(request))
        except StoreUnavailableError:
            return 503, "its database is unreachable, or no server is scheduling"
        except ForbiddenError as error:
            return 403, str(error)
        except (WindwardError, msgspec.DecodeError, ClientDisconnect) as error:
            return 400, self._app.server.masker.mask(str(error))
        except Exception as error:  # The worker would retry a 500 for ever.
            log.exception("A worker's request failed")
            return 400, f"The server could not answer ({type(error).__name__}). See its output."

    async def _dispatch(self, request: Request) -> object:
        if not (secret := request.headers.get("authorization", "").removeprefix("Bearer ")):
            raise ForbiddenError("The request has no worker token.")
        worker_api, holder, action = self._worker_api, digest(secret), request.scope["path"].rpartition("/")[2]
        if action == "renew":
            return await run_in_threadpool(worker_api.renew, holder, await _read_body(request, Node, MAX_PUBLIC_BYTES))
        if action == "claim":
            claim = await _read_body(request, Claim, MAX_PUBLIC_BYTES)
            return await worker_api.claim(holder, claim)
        launch = request.headers.get(LAUNCH_HEADER, "")
        log_name = await run_in_threadpool(worker_api.authorize, holder, launch)
        body = await _read_body(request, SyncRequest if action == "files" else TaskMessage, MAX_LAUNCH_BYTES)
        if body.launch != launch:
            raise ForbiddenError("The request names a task attempt that this worker does not hold.")
        if isinstance(body, SyncRequest):
            return await run_in_threadpool(worker_api.sync_files, holder, body)
        return await worker_api.post(holder, log_name, body)


async def _read_body(request: Request, body_type: Any, limit: int) -> Any:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > limit:
            raise WindwardError(f"A worker's request may have up to {limit:,} bytes.")
    return wire.decode(content, body_type)
