"""Sensors and deferral."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from airflow.sensors.date_time import DateTimeSensor

from windward import DAG, BaseOperator, BaseTrigger, FileSensor, TriggerEvent, task
from windward.runner.deferral import suspension_report
from windward.sdk.exceptions import TaskDeferred

DATE = datetime(2024, 3, 1)


class Ticket(BaseTrigger):
    def __init__(self, behaviour):
        self.behaviour = behaviour

    def serialize(self):
        return f"{__name__}.Ticket", {"behaviour": self.behaviour}

    async def run(self):
        if self.behaviour == "raises":
            raise OSError("no tickets")
        await asyncio.sleep(3600 if self.behaviour == "hangs" else 0)
        if self.behaviour == "fires":
            yield TriggerEvent({"at": DATE})


class Waiter(BaseOperator):
    def __init__(self, *, behaviour, **kwargs):
        super().__init__(**kwargs)
        self.behaviour = behaviour

    def execute(self, context):
        context["ti"].xcom_push("job", 7)
        self.defer(trigger=Ticket(self.behaviour), method_name="done", kwargs={"pair": (1, 2)}, timeout=1)

    def done(self, context, event, pair):
        assert (event, pair, context["ti"].xcom_pull(self.task_id, key="job")) == ({"at": DATE}, (1, 2), 7)


@pytest.mark.parametrize(
    ("behaviour", "said"),
    [
        ("fires", "d: success"),
        ("raises", "OSError: no tickets"),
        ("ends", "ended without yielding an event"),
        ("hangs", "did not fire within"),
    ],
)
def test_a_deferred_task_gets_its_event_or_learns_why_not(airflow3, capsys, behaviour, said):
    with DAG("d") as dag:
        Waiter(task_id="a", behaviour=behaviour)

    dag.test(DATE)

    assert said in capsys.readouterr().out.rpartition("\n\n")[2]


def test_a_time_sensor_waits_without_a_process_and_its_hooks_run_once(both_dialects, capsys):
    hooks, soon = [], datetime.now(UTC) + timedelta(seconds=1)
    with DAG("d", schedule=None) as dag:
        DateTimeSensor(task_id="a", target_time=soon, on_execute_callback=hooks.append)

    assert dag.test(DATE).state == "success"
    assert (len(hooks), datetime.now(UTC) >= soon) == (1, True)


def test_a_deferrable_file_sensor_sees_a_file_that_comes_later(airflow3, tmp_path):
    with DAG("d") as dag:
        FileSensor(task_id="wait", filepath=str(tmp_path / "*.csv"), deferrable=True, poke_interval=0.05)
        task(lambda: (tmp_path / "a.csv").touch(), task_id="make")()

    assert dag.test(DATE).state == "success"


def test_a_wait_shows_only_those_arguments_of_its_trigger_that_name_something(empty_home):
    class Job(BaseTrigger):
        def serialize(self):
            telling = {
                "job_ids": [7, "b"],
                "endpoint": "https://me:word@host/jobs?key=abcd",
                "target_date": DATE.date(),
            }
            return "jobs.Job", telling | {"key": "abcd", "secret_name": "abcd", "api_conn_id": "c", "name": {"a": 1}}

    report = suspension_report("launch", TaskDeferred(trigger=Job(), method_name="done"), None, {})

    assert report.awaited.about == "job_ids=[7, b], endpoint=https://host/jobs, target_date=2024-03-01"
