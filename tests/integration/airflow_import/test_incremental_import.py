import json
import pickle
from datetime import UTC, datetime, timedelta

import pytest

from windward.engine import run_creation
from windward.model.errors import WindwardError
from windward.protocol.commands import DeleteRun, SetNote, SetPaused
from windward.protocol.task_api import AssetScope, SetVariable, StateValue, TaskScope
from windward.store import assets, dags, state_stores, variables_and_connections

from support.databases import MYSQL, POSTGRES


def variable(case, key):
    return case.windward.query(variables_and_connections.get_variable, key)


def day(number):
    return datetime(2024, 1, number, tzinfo=UTC)


def test_a_conflict_is_reported_and_left_unchanged_until_one_side_is_preferred(make_case):
    case = make_case(files=False)
    case.run()
    case.windward.send(SetVariable("closed_from", "mine"))
    case.windward.send(SetVariable("retry_seconds", "7"))
    case.windward.send(SetNote(dag_id="slow", run_id="long", note="mine"))
    case.windward.send(DeleteRun("showcase", "tour"))
    case.airflow.move_to("later")

    report = case.run()

    assert report.conflicts == ["Variable 'closed_from'", "Run 'long' of DAG 'slow'"]
    assert (variable(case, "closed_from"), case.windward.runs("slow")[0].note) == ("mine", "mine")

    assert case.run(prefer="airflow").conflicts == []
    assert (variable(case, "closed_from"), case.windward.runs("slow")[0].state) == ("2024-01-03", "success")
    assert (variable(case, "retry_seconds"), case.windward.runs("showcase")) == ("7", [])


@pytest.mark.parametrize(
    "name", ["3.3.2-sqlite", *(pytest.param(f"3.3.2-{kind.values[0]}", marks=kind.marks) for kind in (POSTGRES, MYSQL))]
)
def test_state_stores_come_over_and_follow_airflow(make_case, name):
    case = make_case(name, files=False)
    sql, key = case.airflow.sql, '"key"' if case.airflow.kind == "postgres" else "`key`"
    [(asset_id, uri), *_] = sql("SELECT id, uri FROM asset ORDER BY id")
    for name, value in [("watermark", '{"day": "\uc6d4"}'), ("pages", "7"), ("old", "1")]:
        values = f"{asset_id}, '{name}', '{value}', '2024-01-02 00:00:00'"
        sql(f"INSERT INTO asset_state_store (asset_id, {key}, value, updated_at) VALUES ({values})")
    for run_id in ("long", "cleaned away"):
        columns = f"dag_id, run_id, task_id, map_index, {key}, value, updated_at"
        values = f"""'slow', '{run_id}', 'work', -1, 'job', '"job-1"', '2024-01-02 00:00:00'"""
        sql(f"INSERT INTO task_state_store ({columns}) VALUES ({values})")

    def stored(scope, name):
        kept = case.windward.query(lambda tx: state_stores.get(tx, state_stores.owner_of(tx, scope), name))
        return kept and json.loads(kept.value)

    asset, task = AssetScope(uri), TaskScope("slow", "long", "work", -1)
    assert case.run().counts["state store values"].new == 4
    assert (stored(asset, "watermark"), stored(task, "job")) == ({"day": "월"}, "job-1")

    sql(f"UPDATE asset_state_store SET value = '8' WHERE {key} <> 'old'")
    sql(f"DELETE FROM asset_state_store WHERE {key} = 'old'")
    sql("UPDATE dag_run SET state = 'failed' WHERE run_id = 'long'")
    with case.windward.store.write() as tx:
        state_stores.put(tx, asset, "pages", StateValue(b"9"), day(3), None)

    assert case.run().conflicts == [f"State 'pages' of asset {uri!r}"]
    assert [stored(asset, name) for name in ("watermark", "pages", "old")] == [8, 9, None]
    assert stored(task, "job") == "job-1"


def test_preferring_windward_settles_a_conflict_for_good(make_case):
    case = make_case(files=False)
    case.windward.send(SetVariable("closed_from", "mine"))

    assert case.run().conflicts == ["Variable 'closed_from'"]
    case.run(prefer="windward")

    assert (case.run().conflicts, variable(case, "closed_from")) == ([], "mine")


def test_a_cleared_run_is_followed_and_a_deleted_one_stays_only_if_it_was_over(make_case):
    case = make_case(files=False)
    case.run()
    case.airflow.sql("UPDATE dag_run SET state = 'queued' WHERE run_id = 'tour'")
    case.airflow.sql("UPDATE task_instance SET state = NULL WHERE task_id = 'broken'")
    case.airflow.sql("DELETE FROM dag_run WHERE dag_id IN ('slow', 'producer')")

    report = case.run()

    assert run_creation.is_running_in_airflow(case.windward.runs("showcase")[0])
    assert case.windward.tasks("showcase")["broken"].state == "none"
    assert (len(case.windward.runs("slow")), len(case.windward.runs("producer"))) == (0, 1)
    assert (report.counts["runs"].changed, report.counts["runs"].removed) == (1, 1)
    assert "Airflow has deleted stay here, and do not run again: 1" in report.notes[-1]


def test_the_cut_over_waits_for_airflow_and_holds_tasks_whose_outcome_is_unknown(make_case):
    case = make_case()
    airflow, windward = case.airflow, case.windward
    with pytest.raises(WindwardError, match=r"scheduler on Linux is still running.*--ignore-heartbeat"):
        case.run(cut_over=True)
    case.run()
    windward.send(SetNote(dag_id="slow", run_id="long", note="mine"))
    airflow.move_to("later")
    airflow.sql("UPDATE dag SET is_paused = 1 WHERE dag_id = 'ledger'")
    airflow.sql("DELETE FROM dataset_dag_run_queue")

    report = case.run(cut_over=True)

    assert run_creation.is_running_in_airflow(windward.runs("slow")[0])
    assert "--drained" in next(line.note for line in report.dags if line.dag_id == "ledger")
    assert windward.dag("ledger").paused
    assert windward.query(assets.pending_events, "both") == []

    windward.send(SetPaused(["plain"], paused=True))
    case.run(cut_over=True, drained=True)
    assert [windward.dag(each).paused for each in ("ledger", "plain", "dormant")] == [False, True, True]

    airflow.sql("UPDATE job SET state = 'running' WHERE job_type = 'SchedulerJob'")
    case.run()
    assert windward.dag("seoul").paused


def test_cleaned_history_is_not_replayed_and_a_queued_event_outlives_it(make_case):
    case = make_case(stage="later")
    case.airflow.sql("DELETE FROM dag_run WHERE dag_id IN ('seoul', 'producer', 'refilled')")
    case.airflow.sql("DELETE FROM dataset_event")
    case.airflow.sql("UPDATE dag SET next_dagrun = NULL WHERE dag_id = 'refilled'")

    lines = {line.dag_id: line for line in case.run().dags}

    assert lines["seoul"].next_run == lines["seoul"].next_run_in_airflow > day(1)
    assert (lines["producer"].next_run, lines["refilled"].next_run) == (None, None)
    assert [event.uri for event, _ in case.windward.query(assets.pending_events, "both")] == ["s3://shop/orders"]


def test_since_keeps_the_older_runs_that_scheduling_needs(make_case):
    case = make_case(stage="later")

    report = case.run(since=case.airflow.now + timedelta(days=400))

    assert [run.logical_date for run in case.windward.runs("ledger")] == [day(2), day(3)]
    assert len(case.windward.runs("seoul")) == 1
    assert report.skipped["runs before --since"] > 3
    assert all(line.next_run == line.next_run_in_airflow for line in report.dags if line.dag_id in ("seoul", "delta"))
    assert len(case.windward.query(assets.pending_events, "both")) == 1


def test_a_file_in_airflow_2_style_keeps_the_dates_that_airflow_3_gave_it(make_case):
    case = make_case("3.3.2-sqlite")
    source = (case.airflow.path / "dags/pipelines.py").read_text("utf-8")
    case.windward.write("pipelines.py", source.replace("schedule=None", "schedule_interval=None"))

    line = next(line for line in case.run().dags if line.dag_id == "plain")

    assert (line.next_run, line.due) == (line.next_run_in_airflow, 0)
    assert "read as Airflow 2" in line.note


def test_a_dag_with_its_own_timetable_keeps_its_place_and_shows_airflows_next_run(make_case):
    case = make_case()
    source = (case.airflow.path / "dags/pipelines.py").read_text("utf-8")
    own = "from airflow.timetables.base import Timetable\nclass Own(Timetable):\n"
    own += "    def next_dagrun_info(self, **_): ...\n"
    case.windward.write("pipelines.py", own + source.replace("timedelta(days=400)", "Own()"))

    line = next(line for line in case.run().dags if line.dag_id == "delta")

    assert f"own timetable will be asked for the next run, and Airflow's is {line.next_run_in_airflow:%F}" in line.note
    assert case.windward.dag("delta").last_interval.end == line.next_run_in_airflow


def test_runs_keep_the_tasks_that_they_had_and_get_their_graph_when_the_file_comes(make_case):
    case = make_case()
    airflow, windward = case.airflow, case.windward
    airflow.sql("UPDATE task_instance SET task_id = 'was_numbers' WHERE task_id = 'numbers'")
    airflow.sql("DELETE FROM task_instance WHERE dag_id = 'slow' AND task_id = 'begin'")
    (airflow.path / "dags").rename(airflow.path / "away")
    case.run()
    (airflow.path / "away").rename(airflow.path / "dags")

    case.run()

    tasks = {task.task_id: task for task in windward.query(dags.get_graph, windward.runs("showcase")[0].graph).tasks}
    assert sorted(tasks) == ["after", "broken", "choose", "double", "left", "right", "was_numbers"]
    assert (tasks["after"].upstream, tasks["double"].upstream) == (("broken",), ())
    assert windward.runs("slow")[0].graph == windward.dag("slow").graph
    assert {name: task.state for name, task in windward.tasks("slow").items()} == {"begin": "none", "wait": "none"}


def test_pickles_are_counted_and_never_loaded(make_case, tmp_path):
    case, witness = make_case(files=False), tmp_path / "unpickled"

    class Trap:
        def __reduce__(self):
            return open, (str(witness), "w")

    for key, protocol in (("day", 0), ("span", 5)):
        case.airflow.sql('UPDATE xcom SET value = ? WHERE "key" = ?', pickle.dumps(Trap(), protocol), key)
    case.airflow.sql("UPDATE dag_run SET conf = ? WHERE run_id IN ('tour', 'long')", pickle.dumps({"x": Trap()}))

    report = case.run()

    assert (report.skipped["pickled XComs"], report.skipped["confs that hold pickled objects"]) == (2, 2)
    assert report.counts["XComs"].new == case.airflow.sql("SELECT count(*) FROM xcom")[0][0] - 2
    assert case.windward.runs("slow")[0].state == "failed"
    assert not witness.exists()


def test_secrets_in_history_are_stored_encrypted(make_case):
    case = make_case(files=False)
    case.airflow.sql("UPDATE xcom SET value = ? WHERE \"key\" = 'digits'", b'"uses p@ss-word"')
    case.airflow.sql("UPDATE dag_run SET conf = ? WHERE run_id = 'tour'", pickle.dumps({"password": "hunter-two"}))

    case.run()

    stored = b"".join(path.read_bytes() for path in case.windward.home.iterdir() if path.is_file())
    assert case.windward.runs("showcase")[0].conf == {"password": "hunter-two"}
    assert [each for each in (b"p@ss-word", b"hunter-two", b"d2luZHdhcmQ") if each in stored] == []
