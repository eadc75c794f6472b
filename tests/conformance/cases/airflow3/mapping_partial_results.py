"""Results of other tasks among a mapped task's shared arguments, and nested in its mapped ones."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG, task


@task
def give(value):
    return value


@task
def show(shared, item, ti=None):
    probe.record(f"{ti.task_id}[{ti.map_index}]", [shared, item])


with DAG("a3_mapping_partial_results", start_date=datetime(2024, 1, 1), schedule="@once"):
    word, numbers = give("word"), give([1, 2])
    show.override(task_id="shared").partial(shared=word).expand(item=numbers)
    show.override(task_id="same_source").partial(shared=numbers).expand(item=numbers)
    show.override(task_id="nested").partial(shared={"k": [word]}).expand(item=[{"n": numbers}])
    PythonOperator.partial(
        task_id="classic", python_callable=lambda n, w: probe.record(f"classic[{n}]", w), op_kwargs={"w": word}
    ).expand(op_args=[[1], [2]])
    BashOperator.partial(task_id="bash", env={"W": word}).expand(bash_command=['test "$W" = word'])
