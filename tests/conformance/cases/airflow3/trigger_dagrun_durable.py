"""A retry of TriggerDagRunOperator reconnects to the run that an earlier try triggered, unless `durable=False`."""

from datetime import UTC, datetime, timedelta

import probe
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, task


class LosesFirstTry(TriggerDagRunOperator):
    """Gives each try its own run id and date."""

    def execute(self, context):
        self.logical_date = datetime(2024, 1, context["ti"].try_number, tzinfo=UTC)
        self.trigger_run_id = f"try{context['ti'].try_number}"
        return super().execute(context)


# The first try of each task fails because its run ends in a state that it counts as failed.
for name in ("again", "not_durable", "fixed_id"):
    with DAG(f"a3_durable_{name}", schedule=None):

        @task
        def work(dag_run=None):
            if probe.count(dag_run.dag_id) == 1:
                raise ValueError("first run")

        work()

with DAG("a3_durable_reconnects", schedule=None):

    @task
    def succeed():
        pass

    succeed()


class ChangesItsMind(LosesFirstTry):
    def execute(self, context):
        if context["ti"].try_number == 1:
            self.allowed_states, self.failed_states = ["failed"], ["success"]
        return super().execute(context)


with DAG("a3_durable_repeats", schedule=None):
    succeed()

with DAG(
    "a3_durable",
    start_date=datetime(2024, 1, 1),
    schedule="@once",
    default_args={"retries": 1, "retry_delay": timedelta(0), "wait_for_completion": True, "poke_interval": 1},
):

    @task(trigger_rule="all_done")
    def run_ids(ti=None):
        for task_id in ("reconnects", "repeats", "again"):
            probe.record(task_id, ti.xcom_pull(task_id, key="trigger_run_id"))

    [
        ChangesItsMind(task_id="reconnects", trigger_dag_id="a3_durable_reconnects"),
        ChangesItsMind(task_id="repeats", trigger_dag_id="a3_durable_repeats", durable=False),
        LosesFirstTry(task_id="again", trigger_dag_id="a3_durable_again"),
        LosesFirstTry(task_id="not_durable", trigger_dag_id="a3_durable_not_durable", durable=False),
        TriggerDagRunOperator(task_id="fixed_id", trigger_dag_id="a3_durable_fixed_id", trigger_run_id="fixed"),
    ] >> run_ids()
