"""What an import stores for the next one, and prints as JSON, keeps its form from release to release."""

import json
from datetime import UTC, datetime

import msgspec
import pytest

from windward.airflow_import.job import Count, DagSummary, ImportState, Report, fingerprint
from windward.airflow_import.run_conversion import local_state_digest, run_digest
from windward.model.connections import ConnectionSpec
from windward.model.ids import digest
from windward.model.records import Run, TaskInstance
from windward.model.states import RunState, TaskState
from windward.protocol.commands import SetConnection, SetPool
from windward.protocol.task_api import SetVariable


@pytest.mark.parametrize(
    ("value", "from_0_1_0"),
    [
        (SetVariable("k", "v", "d"), "1c7bfabbf3850906740fe3cdc7b21b66"),
        (SetPool("p", 3, "d", include_deferred=True), "e2177b4e1852e748d02e8aca0de44171"),
        (SetConnection("c", ConnectionSpec(conn_id="c", host="h", port=1)), "e0cc93fbfe69a21c59c81baa25f77da4"),
    ],
)
def test_an_unchanged_value_keeps_the_fingerprint_that_an_earlier_release_stored(value, from_0_1_0):
    assert fingerprint(value) == from_0_1_0


def test_a_run_keeps_its_digests():
    now = datetime(2024, 1, 1, tzinfo=UTC)
    fields = {"id": 1, "dag_id": "d", "run_id": "r", "run_type": "manual", "dialect": 2, "graph": ""}
    dates = {"logical_date": now, "interval_start": now, "interval_end": now, "run_after": now, "queued_at": now}
    run = Run(**fields, **dates, state=RunState.SUCCESS)
    instance = TaskInstance(run=1, task_id="t", map_index=-1, state=TaskState.FAILED, try_number=2, max_tries=1)

    assert run_digest("d", "r") == digest("('d', 'r')")
    assert local_state_digest(run, [instance], [7]) == digest("('success', None, [('t', -1, 'failed', 2, None)], [7])")


def test_the_state_of_the_last_import_keeps_its_fields():
    stored = {
        "database": "host:/airflow",
        "since": "2024-01-01T00:00:00Z",
        "agreed": {"pool": {"p": {"theirs": "a", "ours": "b"}}},
        "dags": {"d": {"position": None, "was_on": True, "handed_over": True}},
    }

    assert json.loads(msgspec.json.encode(msgspec.convert(stored, ImportState))) == stored


def test_the_report_keeps_its_fields():
    assert " ".join(Report.__struct_encode_fields__) == (
        "airflow schema_version database dags_folder counts skipped settings_taken settings_left conflicts unreadable "
        "notes dags applied"
    )
    assert " ".join(Count.__struct_encode_fields__) == "new changed removed unchanged"
    assert " ".join(DagSummary.__struct_encode_fields__) == (
        "dag_id in_airflow is_paused next_run next_run_in_airflow due unfinished note"
    )
