"""A map shares the fate of a source that failed or was skipped, whatever its rule. A map with no results is empty."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task, task_group
from airflow.exceptions import AirflowSkipException
from airflow.operators.empty import EmptyOperator


@task
def act(what):
    if what == "skip":
        raise AirflowSkipException("asked to skip")
    if what == "fail":
        raise ValueError("asked to fail")
    return what


def named(task_id, rule="all_success"):
    return act.override(task_id=task_id, trigger_rule=rule)


with DAG("a2_mapping_lost_input", start_date=datetime(2024, 1, 1), schedule="@once"):
    failed, skipped = named("failed")("fail"), named("skipped")("skip")
    failed >> named("succeeds_later", "all_done")("ok") >> named("over_failed", "all_failed").expand(what=failed)
    skipped >> named("fails_later", "all_done")("fail") >> named("over_skipped", "none_failed").expand(what=skipped)
    named("over_failed_map", "all_done").expand(what=named("failed_map").expand(what=["fail"]))

    @task_group
    def group(what):
        first = named("first")(what)
        for rule in ("all_skipped", "one_done"):
            first >> EmptyOperator(task_id=rule, trigger_rule=rule)

    group.expand(what=failed)
