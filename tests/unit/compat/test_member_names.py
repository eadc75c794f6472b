"""Each public member of Airflow's classes exists, or has a hint that says what to write instead."""

import json
import runpy
from pathlib import Path

import pytest

from windward import DAG, task
from windward.compat.member_hints import alternative_to_member
from windward.testing import Kit

VECTORS = Path(__file__).parents[2] / "conformance" / "vectors"
ROWS = [json.loads(line) for line in (VECTORS / "members.jsonl").read_text().splitlines()]
#: What Airflow's module of macros imports for its own use.
NOT_MACROS = {"Any", "LC_TIME", "Locale", "TYPE_CHECKING", "add_deprecated_classes", "annotations", "format_datetime"}


@pytest.mark.parametrize(("dialect", "version"), [("2", "2.11.2"), ("3", "3.4.1")])
def test_every_member_is_supplied_or_has_an_alternative(request, monkeypatch, dialect, version):
    request.getfixturevalue(f"airflow{dialect}")
    monkeypatch.setenv("MEMBERS_DIALECT", dialect)
    all_objects = runpy.run_path(str(VECTORS / "members_dag.py"))["all_objects"]
    recorded = {row["kind"]: row["names"].split() for row in ROWS if row["version"] == version}
    recorded["macros"] = set(recorded["macros"]) - NOT_MACROS

    @task
    def find_missing(**context):
        objects = all_objects(context)
        assert objects.keys() == recorded.keys()
        return [
            f"{kind}.{name}"
            for kind, found in objects.items()
            for name in recorded[kind]
            if not alternative_to_member(found, name) and not hasattr(found, name)
        ]

    with DAG("d", schedule=None) as dag:
        find_missing()
    with Kit() as kit:
        result = kit.run(dag)["find_missing"]

    assert (result.error, result.result) == (None, [])


def test_the_error_for_a_missing_member_has_its_alternative(airflow2):
    with DAG("d", schedule=None) as dag:
        task(lambda ti: ti.get_failed_dep_statuses(), task_id="look")()
    with Kit() as kit:
        assert "Run `windward why`" in kit.run(dag)["look"].log
