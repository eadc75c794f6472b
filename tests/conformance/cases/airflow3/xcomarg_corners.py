"""XComArgs for missing keys, None and skipped producers, in f-strings, and multiple_outputs given the wrong thing."""

from datetime import datetime
from typing import TypedDict

import probe
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, task


@task
def give(value):
    return value


@task
def show(value, ti=None):
    probe.record(ti.task_id if ti.map_index < 0 else f"{ti.task_id}[{ti.map_index}]", value)


class Pair(TypedDict):
    a: int


with DAG("a3_xcomarg_corners", start_date=datetime(2024, 1, 1), schedule="@once") as graph:

    @task
    def typed() -> Pair:
        return {"a": 1}

    pair = typed()
    plain = give.override(task_id="plain")({"a": 1})
    skipped = BashOperator(task_id="skipped", bash_command="exit 99")
    show.override(task_id="typed_key")(pair["a"])
    show.override(task_id="typed_missing_key")(pair["b"])
    show.override(task_id="key_of_plain_dict")(plain["a"])
    show.override(task_id="of_none")(task(lambda: None, task_id="none", multiple_outputs=True)())
    show.override(task_id="of_skipped", trigger_rule="all_done")(skipped.output)
    pair >> show.override(task_id="f_string")(f"a={pair['a']} all={pair}")
    show.override(task_id="f_string_makes_no_edge")(f"{plain['nope']}")
    task(lambda: [1], task_id="multiple_list", multiple_outputs=True)()
    task(lambda: {1: 2}, task_id="multiple_int_keys", multiple_outputs=True)()

probe.edges(graph)
