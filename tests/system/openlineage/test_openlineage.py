"""The OpenLineage provider on a real server, with a receiver on loopback. This needs the package index."""

import json
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from windward.operators.virtualenv.environments import find_uv

from support import servers
from support.instance import ROOT, WindwardInstance
from system.providers.environment import call

pytestmark = pytest.mark.drill

HERE = Path(__file__).parent
TOKEN = "a-token-that-must-not-leave"


def summary(event, folder):
    """Return what an event says, without times and without the facets' own details."""
    run, job = event["run"], event["job"]
    datasets = {
        side: sorted(f"{one['namespace']} {one['name']}" for one in event[side]) for side in ("inputs", "outputs")
    }
    found = {
        "job": job["name"],
        "type": event["eventType"],
        # The ids of an asset-triggered run and of a query depend on the time.
        "run": None if job["name"].startswith("reader") or ".query." in job["name"] else run["runId"],
        "run_facets": sorted(run["facets"]),
        "job_facets": sorted(job["facets"]),
        "owners": [owner["name"] for owner in job["facets"].get("ownership", {}).get("owners", [])],
        "error": run["facets"].get("errorMessage", {}).get("message"),
        "task_states": run["facets"].get("airflowState", {}).get("tasksState"),
        "edges": {
            task_id: [task.get("task_group"), task["downstream_task_ids"], task["emits_ol_events"]]
            for task_id, task in job["facets"].get("airflow", {}).get("tasks", {}).items()
        },
        **datasets,
    }
    # Airflow sends the token in an error's message.
    return json.loads(json.dumps(found).replace(str(folder), "<folder>").replace(TOKEN, "***"))


def in_order(summaries):
    return sorted(summaries, key=lambda event: (event["job"], event["run"] or "", event["type"]))


def receiver(events):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            events.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(201)
            self.end_headers()

        def log_message(self, *_):
            pass

    return Handler


def test_the_provider_sends_the_events_that_it_sends_on_airflow(tmp_path):
    python, pinned = tmp_path / "venv/bin/python", {"UV_CONSTRAINT": str(HERE.parent / "providers/constraints.txt")}
    call(find_uv(), "venv", "--python", sys.executable, tmp_path / "venv")
    call(find_uv(), "pip", "install", "--python", python, "--editable", ROOT, "uv", **pinned)
    call(python, "-m", "windward", "providers", "add", "openlineage", "sqlite", "common-io", **pinned)
    expected, events = json.loads((HERE / "openlineage.json").read_text()), []
    for event in expected:  # The provider makes this facet with a query on Airflow's own tables.
        event["run_facets"] = [name for name in event["run_facets"] if name != "jobDependencies"]
    with (
        servers.http(receiver(events)) as url,
        WindwardInstance(tmp_path, command=(python, "-m", "windward")) as windward,
    ):
        windward.environment |= {
            "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps({"type": "http", "url": url}),
            "AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT": "60",
            "AIRFLOW_CONN_SHOP": json.dumps({"conn_type": "sqlite", "host": f"{tmp_path}/shop.db"}),
            "AIRFLOW_VAR_TOKEN": TOKEN,
            "LINEAGE_FOLDER": str(tmp_path),
        }
        windward.write("lineage.py", (HERE / "dags/lineage.py").read_bytes())
        windward.start()
        for dag_id in ("shop", "broken", "reader"):
            windward.wait_for_runs(dag_id)
        windward.wait(lambda: len(events) >= len(expected), "for all events")

        assert in_order(summary(event, tmp_path) for event in events) == expected
        assert TOKEN not in json.dumps(events)
        assert "shop.publish ***" in windward.log("shop", "publish")
