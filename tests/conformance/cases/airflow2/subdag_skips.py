"""`propagate_skipped_state` skips the tasks directly after a SubDAG whose last tasks were skipped."""

from datetime import datetime

from airflow import DAG
from airflow.exceptions import AirflowSkipException
from airflow.operators.empty import EmptyOperator
from airflow.operators.python import PythonOperator
from airflow.operators.subdag import SkippedStatePropagationOptions, SubDagOperator

START = datetime(2024, 1, 1)
ANY_LEAF, ALL_LEAVES = SkippedStatePropagationOptions.ANY_LEAF, SkippedStatePropagationOptions.ALL_LEAVES


def skip():
    raise AirflowSkipException


with DAG("subdag_skips", schedule="@once", start_date=START):
    for name, option, all_skip in [
        ("default", None, True),
        ("any", ANY_LEAF, False),
        ("all_of_some", ALL_LEAVES, False),
        ("all", ALL_LEAVES, True),
    ]:
        with DAG(f"subdag_skips.{name}", schedule="@once", start_date=START) as subdag:
            PythonOperator(task_id="skips", python_callable=skip)
            if not all_skip:
                EmptyOperator(task_id="succeeds")
        section = SubDagOperator(task_id=name, subdag=subdag, propagate_skipped_state=option, poke_interval=2)
        after = EmptyOperator(task_id=f"after_{name}", trigger_rule="all_done")
        section >> after >> EmptyOperator(task_id=f"last_{name}", trigger_rule="all_done")
