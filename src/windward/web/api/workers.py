"""The routes for workers. They take a node's secret and no user's token, and so stand apart from all others."""

import asyncio
import logging
from collections.abc import Coroutine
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
from windward.protocol.worker_api import LAUNCH_HEADER, PATH, VERSION_HEADER, ClaimRequest, SyncRequest, TaskMessage
from windward.queries.lookups import StoreUnavailableError
from windward.web.core.context import AppState

log = logging.getLogger(__name__)

#: For the routes that anyone can call, and for those that only the holder of a launch can.
MAX_OPEN_BYTES, MAX_HELD_BYTES = 64 << 10, 2 * MAX_XCOM_BYTES


class WorkerRoutes:
    def __init__(self, app: AppState, others: ASGIApp) -> None:
        self._app, self._gateway, self._others = app, app.server.worker_api, others

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST" or not scope["path"].startswith(f"{PATH}/"):
            await self._others(scope, receive, send)
            return
        status, content = await self._outcome(Request(scope, receive))
        kind = "application/msgpack" if status == 200 else "text/plain"
        await Response(content, status, {VERSION_HEADER: VERSION}, kind)(scope, receive, send)

    async def _outcome(self, request: Request) -> tuple[int, bytes | str]:
        if request.headers.get(VERSION_HEADER) != VERSION:
            return 409, f"it is Windward {VERSION}, and a worker must be the same version"
        try:
            return 200, msgspec.msgpack.encode(await self._answer(request))
        except StoreUnavailableError:
            return 503, "its database is away, or no server is scheduling"
        except ForbiddenError as error:
            return 403, str(error)
        except (WindwardError, msgspec.DecodeError, ClientDisconnect) as error:
            return 400, self._app.server.masker.mask(str(error))
        except Exception as error:  # A 500 would be asked again for ever.
            log.exception("A worker's request failed")
            return 400, f"The server could not answer ({type(error).__name__}). See its output."

    async def _answer(self, request: Request) -> object:
        if not (secret := request.headers.get("authorization", "").removeprefix("Bearer ")):
            raise ForbiddenError("A worker must say who it is.")
        gateway, holder, what = self._gateway, digest(secret), request.url.path.rpartition("/")[2]
        if what == "renew":
            return await run_in_threadpool(gateway.renew, holder, await _body(request, Node, MAX_OPEN_BYTES))
        if what == "claim":
            return await self._in_the_server(gateway.claim(holder, await _body(request, ClaimRequest, MAX_OPEN_BYTES)))
        launch = request.headers.get(LAUNCH_HEADER, "")
        log_name = await run_in_threadpool(gateway.log_of, holder, launch)
        body = await _body(request, SyncRequest if what == "files" else TaskMessage, MAX_HELD_BYTES)
        if body.launch != launch:
            raise ForbiddenError("A launch may speak only for itself.")
        if isinstance(body, SyncRequest):
            return await run_in_threadpool(gateway.files, holder, body)
        return await self._in_the_server(gateway.post(holder, log_name, body))

    async def _in_the_server(self, work: Coroutine[Any, Any, object]) -> object:
        if not (loop := self._app.server.loop) or loop.is_closed():
            work.close()
            raise StoreUnavailableError("The server is starting or stopping.")
        done = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
        await asyncio.wait([done])
        if done.cancelled():
            raise StoreUnavailableError("The server is stopping.")
        return done.result()


async def _body(request: Request, kind: Any, limit: int) -> Any:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > limit:
            raise WindwardError(f"A worker's request may have up to {limit:,} bytes.")
    return wire.decode(content, kind)
