"""What a request wants of users' code. None of that may run in the server, so the command line does it."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict

from windward.model.connections import ConnectionSpec
from windward.model.errors import ForbiddenError, WindwardError
from windward.model.phrases import Phrase
from windward.model.records import Run, TaskInstance
from windward.web.site import Site

PATIENCE_SECONDS = 30
_at_once = threading.BoundedSemaphore(2)


def render(site: Site, run: Run, task: TaskInstance) -> dict[str, dict[str, str]]:
    """Each templated field's `template` and `rendered`, as JSON."""
    where = (run.dag_id, task.task_id, run.run_id)
    fields: dict[str, dict[str, str]] = _ask(
        site, "tasks", "render", "-o", "json", f"--map-index={task.map_index}", "--", *where
    )
    return fields


def test_connection(site: Site, connection: ConnectionSpec) -> tuple[bool, str]:
    if site.settings.core.test_connection.lower() != "enabled":
        raise ForbiddenError(
            Phrase(
                "Testing connections is off, since it makes the server call out. Set [core] test_connection to Enabled."
            )
        )
    given = {"AIRFLOW_CONN_ON_TRIAL": json.dumps(asdict(connection))}
    [result] = _ask(site, "connections", "test", "on_trial", "-o", "json", environment=given)
    return result["works"], result["message"]


def _ask(site: Site, *words: str, environment: Mapping[str, str] = {}) -> Any:
    if not _at_once.acquire(timeout=1):
        raise WindwardError(Phrase("Two such requests are under way already. Try again in a moment."))
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "windward", *words],
            env={**os.environ, **environment, "WINDWARD_HOME": str(site.settings.home)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise WindwardError(Phrase("There was no answer in {seconds} s.", seconds=PATIENCE_SECONDS)) from None
    finally:
        _at_once.release()
    try:
        return json.loads(done.stdout)
    except ValueError:
        lines = done.stderr.strip().splitlines()
        raise WindwardError(
            next((line for line in lines if line.startswith(("Failed:", "Error:"))), "".join(lines[-1:]))
        ) from None
