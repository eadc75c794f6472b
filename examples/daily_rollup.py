"""A daily total that waits for its 24 hourly counts, and then triggers an email. Written for Airflow 2.

The graph of each of the three DAGs shows the others, and the Assets page shows them all.
"""

import random
from datetime import datetime

from airflow import DAG
from airflow.decorators import task
from airflow.operators.trigger_dagrun import TriggerDagRunOperator

from windward import WaitFor

COMMON = {"start_date": datetime(2024, 3, 1), "end_date": datetime(2024, 3, 1, 23), "catchup": True}

with DAG("hourly_visits", schedule_interval="@hourly", max_active_runs=2, **COMMON, tags=["example"], doc_md=__doc__):

    @task
    def count(ts=None):
        return random.Random(ts).randint(50, 400)

    count()

with DAG("daily_rollup", schedule_interval="@daily", **COMMON, tags=["example"], doc_md=__doc__):
    hours = WaitFor(task_id="hours_counted", external_dag_id="hourly_visits", external_task_id="count")
    mail = TriggerDagRunOperator(task_id="send", trigger_dag_id="rollup_mail", conf={"day": "{{ ds }}"})
    hours >> mail

with DAG("rollup_mail", schedule_interval=None, tags=["example"], doc_md=__doc__):

    @task
    def write(dag_run=None):
        print(f"Every hour of {dag_run.conf.get('day', 'the day')} is counted.")

    write()
