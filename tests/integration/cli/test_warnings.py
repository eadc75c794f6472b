"""What would otherwise be swallowed, or wait for ever without a word."""

import signal

import pytest


def test_arguments_that_do_nothing_are_reported(windward):
    defaults = {"retires": 3, "catchup": False, "owner": "me"}
    windward.write_dag("d.py", f'with DAG("d", default_args={defaults}): EmptyOperator(task_id="t", queue="gpu")')

    assert windward.run("dags", "test", "d").stderr.splitlines() == [
        "Note: line 2: queue has no effect: the task runs on the server's machine",
        "Note: line 2: no task takes 'retires' of default_args. Did you mean 'retries'?",
        "Note: line 2: no task takes 'catchup' of default_args. Give it to the DAG itself.",
    ]


def test_a_wait_for_another_dag_says_how_that_dag_stands(windward):
    windward.write_dag(
        "d.py",
        """
        from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
        from airflow.providers.standard.sensors.external_task import ExternalTaskSensor

        with DAG("child", is_paused_upon_creation=True):
            EmptyOperator(task_id="t")

        with DAG("d", schedule="@once", start_date=datetime(2024, 1, 1)):
            ExternalTaskSensor(task_id="typo", external_dag_id="chlid")
            ExternalTaskSensor(task_id="no_run", external_dag_id="child", execution_delta=timedelta(hours=1))
            TriggerDagRunOperator(task_id="paused", trigger_dag_id="child", wait_for_completion=True)
        """,
    )
    windward.start().wait(lambda: [task.state for task in windward.tasks("d").values()] == ["deferred"] * 3)

    reasons = {row["task_id"]: row["reason"] for row in windward.rows("tasks", "states-for-dag-run", "d")}

    assert reasons["typo"].endswith("chlid: there is no such DAG")
    assert "child: it has no run for 2023-12-31T23:00:00" in reasons["no_run"]
    assert reasons["paused"].endswith("child: queued: the DAG is paused")


def test_a_restart_does_not_give_a_poking_sensor_its_timeout_again(windward):
    windward.write_dag(
        "d.py",
        """
        from airflow.sdk import BaseSensorOperator

        class Never(BaseSensorOperator):
            def poke(self, context):
                note("since", context["ti"].waiting_since and context["ti"].waiting_since.isoformat())

        with DAG("d", schedule="@once", start_date=datetime(2024, 1, 1)):
            Never(task_id="t", poke_interval=600)
        """,
    )
    windward.start().wait(lambda: windward.notes("since"))
    windward.stop(signal.SIGINT)

    windward.start().wait(lambda: len(windward.notes("since")) == 2)

    assert windward.notes("since") == ["None", windward.attempts("d", "t")[0].started_at.isoformat()]


@pytest.mark.parametrize(
    ("line", "instead"),
    [
        ("from airflow.api.common.trigger_dag import trigger_dag", "TriggerDagRunOperator"),
        ("from airflow.models import DagRun; DagRun.dag_id == 'x'", "DagRun.find"),
        ("DAG('d').clear()", "windward tasks clear"),
    ],
)
def test_code_that_uses_airflows_database_is_told_what_to_write_instead(windward, line, instead):
    windward.write_dag("d.py", line)

    assert instead in windward.rows("dags", "list-import-errors", status=1)[0]["error"]


def test_templates_and_tests_can_read_what_airflow_offers_them(windward):
    windward.write_dag(
        "d.py",
        """
        from airflow.utils.dag_cycle_tester import check_cycle

        with DAG("d") as dag:
            @task(outlets=[Asset("s3://a")])
            def make(outlet_events=None):
                outlet_events.for_asset(uri="s3://a").extra = {"rows": 7}

            @task
            def look(ti=None):
                assert [each.task_id for each in dag.get_task_instances(state="success")] == ["make", "read"]
                assert ti.get_previous_start_date() is None

            command = "test {{ inlet_events.for_asset(uri='s3://a')[-1].extra.rows }} = 7"
            make() >> BashOperator(task_id="read", inlets=[Asset("s3://a")], bash_command=command) >> look()
        check_cycle(dag)
        """,
    )

    assert "d: success" in windward.run("dags", "test", "d").stdout
