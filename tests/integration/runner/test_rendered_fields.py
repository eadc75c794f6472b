"""An operator that replaces its rendered fields after it has run, as dbt operators do with their compiled SQL."""

import json

import pytest

from windward.store import runs

from support.instance import WindwardInstance

DAGS = """
from airflow.models import BaseOperator
from airflow.models.renderedtifields import RenderedTaskInstanceFields as Fields
from airflow.utils.session import create_session

class Compile(BaseOperator):
    template_fields = ("sql", "compiled")

    def __init__(self, store, **kwargs):
        super().__init__(**kwargs)
        self.store, self.sql, self.compiled = store, "select '{{ run_id }}'", ""

    def execute(self, context):
        self.compiled = "select 'hunter2-secret'" if Variable.get("db_password") else ""
        with create_session() as session:
            self.store(self, context["ti"], session)

def all_runs(ti, session):
    return session.query(Fields).filter(Fields.dag_id == ti.dag_id, Fields.task_id == ti.task_id)

def own_record(ti, session):
    return all_runs(ti, session).filter_by(run_id=ti.run_id)

def unchanged(task, ti, session):
    pass

def by_flag(task, ti, session):
    task.overwrite_rtif_after_execution = True

def by_flag_and_failed(task, ti, session):
    by_flag(task, ti, session)
    raise ValueError("a model failed")

def by_session(task, ti, session):
    record = Fields(ti, render_templates=False)
    own_record(ti, session).filter(Fields.map_index == ti.map_index).delete()
    session.add(record)

def deleted(task, ti, session):
    own_record(ti, session).delete()

def all_runs_deleted(task, ti, session):
    all_runs(ti, session).delete()

def other_index_deleted(task, ti, session):
    own_record(ti, session).filter(Fields.map_index == 7).delete()

with DAG("d"):
    for store in (unchanged, by_flag, by_flag_and_failed, by_session, deleted, all_runs_deleted, other_index_deleted):
        Compile(task_id=store.__name__, store=store)
"""


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    with WindwardInstance(tmp_path_factory.mktemp("fields"), AIRFLOW_VAR_DB_PASSWORD="hunter2-secret") as windward:
        windward.write_dag("d.py", DAGS)
        windward.start().wait(lambda: windward.dag("d"))
        windward.run("dags", "trigger", "d", "--run-id", "one")
        windward.wait_for_runs("d")
        yield windward


def stored(windward, task_id):
    rendering = windward.query(runs.get_rendering, windward.tasks("d")[task_id].key)
    return {name: (json.loads(field.template), json.loads(field.rendered)) for name, field in rendering.fields.items()}


@pytest.mark.parametrize("task_id", ["by_flag", "by_flag_and_failed", "by_session"])
def test_the_new_values_are_stored_masked_beside_their_templates(windward, task_id):
    assert stored(windward, task_id) == {
        "sql": ("select '{{ run_id }}'", "select 'one'"),
        "compiled": ("", "select '***'"),
    }


def test_an_operator_that_does_not_ask_keeps_its_first_values(windward):
    assert stored(windward, "unchanged")["compiled"] == ("", "")


def test_a_task_can_delete_its_own_record(windward):
    assert stored(windward, "deleted") == {}


@pytest.mark.parametrize("task_id", ["all_runs_deleted", "other_index_deleted"])
def test_other_records_cannot_be_deleted(windward, task_id):
    [attempt] = windward.attempts("d", task_id)

    assert "can only delete and add its own record" in attempt.failure.message
    assert stored(windward, task_id)["sql"][1] == "select 'one'"
