"""Write each day's edition, send only the latest one, and clean up even after a failure. Written for Airflow 2."""

from datetime import datetime

from airflow import DAG
from airflow.operators.bash import BashOperator
from airflow.operators.dummy import DummyOperator
from airflow.operators.latest_only import LatestOnlyOperator
from airflow.operators.python import BranchPythonOperator
from airflow.utils.edgemodifier import Label
from lib import workspace


def choose_edition(logical_date):
    return "weekend_edition" if logical_date.isoweekday() > 5 else "weekday_edition"


with DAG(
    "newsletter",
    start_date=datetime(2024, 1, 1),
    schedule_interval="0 7 * * *",
    catchup=False,
    default_args={"env": {"DRAFT": str(workspace.path("draft-{{ ts_nodash }}.txt"))}, "append_env": True},
    tags=["example"],
    doc_md=__doc__,
):
    choose = BranchPythonOperator(task_id="choose", python_callable=choose_edition)
    weekday = BashOperator(task_id="weekday_edition", bash_command='echo "Briefing for {{ ds }}" > "$DRAFT"')
    weekend = BashOperator(task_id="weekend_edition", bash_command='echo "Long reads for {{ ds }}" > "$DRAFT"')
    written = DummyOperator(task_id="written", trigger_rule="none_failed_min_one_success")
    newest = LatestOnlyOperator(task_id="only_the_newest")
    send = BashOperator(task_id="send", bash_command='echo "Sending: $(cat "$DRAFT")"')
    clean_up = BashOperator(task_id="clean_up", bash_command='rm -f "$DRAFT"', trigger_rule="all_done")

    choose >> Label("Monday to Friday") >> weekday >> written
    choose >> Label("Saturday and Sunday") >> weekend >> written
    written >> newest >> send >> clean_up
