"""The events of the triggers that watch a folder or an address, for an operator that defers to them."""

# trigger: a3_event_triggers --run-id once --logical-date 2024-02-01T00:00:00+00:00
# env: AIRFLOW_CONN_A3_EVENT_TRIGGERS=http://<http>
from datetime import timedelta
from pathlib import Path

import probe
from airflow.providers.http.triggers.http import HttpEventTrigger, HttpSensorTrigger
from airflow.providers.standard.triggers.file import DirectoryFileDeleteTrigger
from airflow.sdk import DAG, BaseOperator, task

FOLDER = Path(probe.path("flag")).parent


class Defers(BaseOperator):
    def __init__(self, trigger, seconds=300, **kwargs):
        super().__init__(**kwargs)
        self.trigger, self.seconds = trigger, seconds

    def execute(self, context):
        self.defer(trigger=self.trigger(), method_name="done", timeout=timedelta(seconds=self.seconds))

    def done(self, context, event=None):
        if isinstance(event, dict) and "response" in event:
            event = {**event, "response": "(left out)"}
        probe.record(self.task_id, repr(event).replace(str(FOLDER), "FOLDER"))
        if self.task_id == "directory":
            probe.record("left", (FOLDER / "flag").exists())


def asking(name, **more):
    where = {"http_conn_id": "a3_event_triggers", "endpoint": f"airflow3/event_triggers/{name}.json"}
    return lambda: HttpEventTrigger("a3_event_checks.is_ready", poll_interval=0.5, **where, **more)


with DAG("a3_event_triggers"):

    @task
    def publish():
        (FOLDER / "flag").touch()
        (FOLDER / "yes.json").write_text('{"ready": true}')
        (FOLDER / "no.json").write_text('{"ready": false}')

    publish() >> [
        Defers(task_id="directory", trigger=lambda: DirectoryFileDeleteTrigger(directory=str(FOLDER), filename="flag")),
        Defers(task_id="ready", trigger=asking("yes")),
        Defers(task_id="not_ready", trigger=asking("no"), seconds=5),
        Defers(task_id="missing", trigger=asking("nope", max_consecutive_failures=2)),
        Defers(
            task_id="sensed",
            trigger=lambda: HttpSensorTrigger("airflow3/event_triggers/no.json", "a3_event_triggers"),
        ),
    ]
