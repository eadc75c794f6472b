"""A large value, a secret and a working file, each passed from one task to the next. Written for Airflow 2."""

import secrets
from datetime import datetime

from airflow.decorators import dag, task
from airflow.operators.bash import BashOperator

from windward import Secret


@dag(start_date=datetime(2024, 1, 1), schedule_interval="@once", tags=["example"], doc_md=__doc__)
def large_values():
    @task
    def log_in():
        return Secret(secrets.token_hex(16))

    @task
    def download(token):
        print(f"Calling the meters with {token.reveal()}")  # The log shows ***.
        # This is about 1 MB, so it is stored in a file automatically. The same works for bytes or a pandas frame.
        return [{"meter": number, "kwh": number % 7} for number in range(50_000)]

    @task
    def write_report(readings, scratch):
        (scratch / "report.txt").write_text(f"{sum(each['kwh'] for each in readings):,} kWh in all\n")

    publish = BashOperator(task_id="publish", bash_command='cat "$FOLDER/report.txt"', env={"FOLDER": "{{ scratch }}"})
    write_report(download(log_in())) >> publish


large_values()
