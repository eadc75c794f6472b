"""The routes."""

import time

from fastapi import FastAPI
from fastapi.responses import JSONResponse

from windward.model.version import VERSION
from windward.scheduler.server import Server

#: The scheduler's loop comes round every few seconds even when it is idle.
STALLED_SECONDS = 30


def create_app(server: Server) -> FastAPI:
    app = FastAPI(docs_url=None, redoc_url=None, openapi_url=None)

    @app.get("/health")
    @app.get("/api/v2/monitor/health")
    def health() -> JSONResponse:
        healthy = not server.trouble and time.monotonic() - server.heartbeat < STALLED_SECONDS
        status = {"status": "healthy" if healthy else "unhealthy"}
        return JSONResponse({"metadatabase": status, "scheduler": status}, status_code=200 if healthy else 503)

    @app.get("/api/v2/version")
    def version() -> dict[str, str]:
        return {"version": VERSION}

    return app
