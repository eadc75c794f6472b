"""Each index of a mapped upstream counts as a parent for the trigger rules, and an empty map as one skipped parent."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task
from airflow.exceptions import AirflowSkipException
from airflow.operators.empty import EmptyOperator


@task
def act(what):
    if what == "skip":
        raise AirflowSkipException("asked to skip")
    if what == "fail":
        raise ValueError("asked to fail")
    return what


@task
def give(value):
    return value


RULES = [
    "all_success",
    "all_failed",
    "all_done",
    "all_skipped",
    "one_success",
    "one_failed",
    "one_done",
    "none_failed",
    "none_skipped",
    "none_failed_min_one_success",
]

with DAG("a2_mapping_trigger_rules", start_date=datetime(2024, 1, 1), schedule="@once"):
    sources = {"ok_skip": ["ok", "skip"], "ok_fail": ["ok", "fail"], "empty": []}
    for name, values in sources.items():
        mapped = act.override(task_id=name).expand(what=values)
        for rule in RULES:
            mapped >> EmptyOperator(task_id=f"{name}.{rule}", trigger_rule=rule)
    broken = act.override(task_id="broken")("fail")
    broken >> give.override(task_id="literal_all_done", trigger_rule="all_done").expand(value=[1, 2])
    broken >> give.override(task_id="literal_blocked").expand(value=[1, 2])
    give.override(task_id="over_failed_all_done", trigger_rule="all_done").expand(value=broken)
    give.override(task_id="over_skipped_none_failed", trigger_rule="none_failed").expand(value=act("skip"))
