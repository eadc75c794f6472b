"""Passes values in every way that uses XComs. The last task writes what it has received."""

import json
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow import DAG
from airflow.decorators import task
from airflow.models import BaseOperator
from airflow.operators.bash import BashOperator
from airflow.triggers.temporal import TimeDeltaTrigger


class Deferring(BaseOperator):
    def execute(self, context):
        context["ti"].xcom_push("before", ["pushed", "before deferring"])
        self.defer(trigger=TimeDeltaTrigger(timedelta(seconds=1)), method_name="resume")

    def resume(self, context, event):
        return context["ti"].xcom_pull(task_ids=self.task_id, key="before")


with DAG("passing", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def numbers():
        return [1, 2, 3]

    @task
    def square(number):
        return {"square": number**2}

    @task
    def unwrap(item):
        return item["square"]

    @task(multiple_outputs=True)
    def several():
        return {"city": "서울", "when": datetime(2024, 5, 6, tzinfo=UTC)}

    @task.branch
    def choose():
        return "chosen"

    @task(retries=1, retry_delay=timedelta(0))
    def flaky(ti=None):
        left_over = ti.xcom_pull(task_ids="flaky", key="draft")
        ti.xcom_push("draft", f"try {ti.try_number}")
        if ti.try_number == 1:
            raise ValueError("the first try fails")
        return [left_over, ti.xcom_pull(task_ids="flaky", key="draft")]

    @task.external_python(python=os.environ["OTHER_PYTHON"], expect_airflow=False)
    def isolated(values):
        return sum(values)

    @task(trigger_rule="none_failed")
    def report(when, squares, received, ti=None):
        received |= {"when": when.isoformat(), "squares": list(squares), "other": ti.xcom_pull(task_ids="other")}
        Path(os.environ["XCOM_FOLDER"], "report.json").write_text(json.dumps(received))

    listed, outputs = numbers(), several()
    chosen = BashOperator(task_id="chosen", bash_command="echo {{ ti.xcom_pull(task_ids='numbers') | sum }}")
    other = BashOperator(task_id="other", bash_command="echo other")
    choose() >> [chosen, other]
    listed >> chosen
    received = {
        "city": outputs["city"],
        "templated": chosen.output,
        "retried": flaky(),
        "isolated": isolated(listed),
        "deferred": Deferring(task_id="deferring").output,
    }
    other >> report(outputs["when"], unwrap.expand(item=square.expand(number=listed)), received)
