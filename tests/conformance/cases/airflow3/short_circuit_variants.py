"""@task.short_circuit with falsy and truthy values, its XCom, and joins with a live branch."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task

with DAG("a3_short_circuit_variants", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task.short_circuit
    def gate(value):
        return value

    @task
    def report(value, ti=None):
        probe.record(ti.task_id, value)

    live = EmptyOperator(task_id="live")
    report.override(task_id="after_list")(gate.override(task_id="list")([0]))
    gate.override(task_id="none")(None) >> EmptyOperator(task_id="after_none")
    gate.override(task_id="leaf")(False)
    [gate.override(task_id="zero")(0) >> EmptyOperator(task_id="after_zero"), live] >> EmptyOperator(
        task_id="hard_join", trigger_rule="none_failed"
    )
    soft = gate.override(task_id="soft", ignore_downstream_trigger_rules=False)("")
    child = soft >> EmptyOperator(task_id="soft_child", trigger_rule="all_done")
    [child, live] >> EmptyOperator(task_id="soft_join", trigger_rule="none_failed")
