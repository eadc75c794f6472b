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


def variable(move, key):
    return move.windward.query(variables_and_connections.get_variable, key)


def day(number):
    return datetime(2024, 1, number, tzinfo=UTC)


def test_a_conflict_is_reported_and_left_unchanged_until_one_side_is_preferred(move):
    move = move(files=False)
    move.run()
    move.windward.send(SetVariable("closed_from", "mine"))
    move.windward.send(SetVariable("retry_seconds", "7"))
    move.windward.send(SetNote(dag_id="slow", run_id="long", note="mine"))
    move.windward.send(DeleteRun("showcase", "tour"))
    move.airflow.move_to("later")

    report = move.run()

    assert report.conflicts == ["Variable 'closed_from'", "Run 'long' of DAG 'slow'"]
    assert (variable(move, "closed_from"), move.windward.runs("slow")[0].note) == ("mine", "mine")

    assert move.run(prefer="airflow").conflicts == []
    assert (variable(move, "closed_from"), move.windward.runs("slow")[0].state) == ("2024-01-03", "success")
    assert (variable(move, "retry_seconds"), move.windward.runs("showcase")) == ("7", [])


@pytest.mark.parametrize(
    "name", ["3.3.2-sqlite", *(pytest.param(f"3.3.2-{kind.values[0]}", marks=kind.marks) for kind in (POSTGRES, MYSQL))]
)
def test_state_stores_come_over_and_follow_airflow(move, name):
    move = move(name, files=False)
    sql, key = move.airflow.sql, '"key"' if move.airflow.kind == "postgres" else "`key`"
    [(asset_id, uri), *_] = sql("SELECT id, uri FROM asset ORDER BY id")
    for name, value in [("watermark", '{"day": "\uc6d4"}'), ("pages", "7"), ("old", "1")]:
        values = f"{asset_id}, '{name}', '{value}', '2024-01-02 00:00:00'"
        sql(f"INSERT INTO asset_state_store (asset_id, {key}, value, updated_at) VALUES ({values})")
    for run_id in ("long", "cleaned away"):
        columns = f"dag_id, run_id, task_id, map_index, {key}, value, updated_at"
        values = f"""'slow', '{run_id}', 'work', -1, 'job', '"job-1"', '2024-01-02 00:00:00'"""
        sql(f"INSERT INTO task_state_store ({columns}) VALUES ({values})")

    def stored(scope, name):
        kept = move.windward.query(lambda tx: state_stores.get(tx, state_stores.owner_of(tx, scope), name))
        return kept and json.loads(kept.value)

    asset, task = AssetScope(uri), TaskScope("slow", "long", "work", -1)
    assert move.run().counts["state store values"].new == 4
    assert (stored(asset, "watermark"), stored(task, "job")) == ({"day": "월"}, "job-1")

    sql(f"UPDATE asset_state_store SET value = '8' WHERE {key} <> 'old'")
    sql(f"DELETE FROM asset_state_store WHERE {key} = 'old'")
    sql("UPDATE dag_run SET state = 'failed' WHERE run_id = 'long'")
    with move.windward.store.write() as tx:
        state_stores.put(tx, asset, "pages", StateValue(b"9"), day(3), None)

    assert move.run().conflicts == [f"State 'pages' of asset {uri!r}"]
    assert [stored(asset, name) for name in ("watermark", "pages", "old")] == [8, 9, None]
    assert stored(task, "job") == "job-1"


def test_preferring_windward_settles_a_conflict_for_good(move):
    move = move(files=False)
    move.windward.send(SetVariable("closed_from", "mine"))

    assert move.run().conflicts == ["Variable 'closed_from'"]
    move.run(prefer="windward")

    assert (move.run().conflicts, variable(move, "closed_from")) == ([], "mine")


def test_a_cleared_run_is_followed_and_a_deleted_one_stays_only_if_it_was_over(move):
    move = move(files=False)
    move.run()
    move.airflow.sql("UPDATE dag_run SET state = 'queued' WHERE run_id = 'tour'")
    move.airflow.sql("UPDATE task_instance SET state = NULL WHERE task_id = 'broken'")
    move.airflow.sql("DELETE FROM dag_run WHERE dag_id IN ('slow', 'producer')")

    report = move.run()

    assert run_creation.is_running_in_airflow(move.windward.runs("showcase")[0])
    assert move.windward.tasks("showcase")["broken"].state == "none"
    assert (len(move.windward.runs("slow")), len(move.windward.runs("producer"))) == (0, 1)
    assert (report.counts["runs"].changed, report.counts["runs"].removed) == (1, 1)
    assert "Airflow has deleted stay here, and do not run again: 1" in report.notes[-1]


def test_the_cut_over_waits_for_airflow_and_holds_tasks_whose_outcome_is_unknown(move):
    move = move()
    airflow, windward = move.airflow, move.windward
    with pytest.raises(WindwardError, match=r"scheduler on Linux is still running.*--ignore-heartbeat"):
        move.run(cut_over=True)
    move.run()
    windward.send(SetNote(dag_id="slow", run_id="long", note="mine"))
    airflow.move_to("later")
    airflow.sql("UPDATE dag SET is_paused = 1 WHERE dag_id = 'ledger'")
    airflow.sql("DELETE FROM dataset_dag_run_queue")

    report = move.run(cut_over=True)

    assert run_creation.is_running_in_airflow(windward.runs("slow")[0])
    assert "--drained" in next(line.note for line in report.dags if line.dag_id == "ledger")
    assert windward.dag("ledger").paused
    assert windward.query(assets.pending_events, "both") == []

    windward.send(SetPaused(["plain"], paused=True))
    move.run(cut_over=True, drained=True)
    assert [windward.dag(each).paused for each in ("ledger", "plain", "dormant")] == [False, True, True]

    airflow.sql("UPDATE job SET state = 'running' WHERE job_type = 'SchedulerJob'")
    move.run()
    assert windward.dag("seoul").paused


def test_cleaned_history_is_not_replayed_and_a_queued_event_outlives_it(move):
    move = move(stage="later")
    move.airflow.sql("DELETE FROM dag_run WHERE dag_id IN ('seoul', 'producer', 'refilled')")
    move.airflow.sql("DELETE FROM dataset_event")
    move.airflow.sql("UPDATE dag SET next_dagrun = NULL WHERE dag_id = 'refilled'")

    lines = {line.dag_id: line for line in move.run().dags}

    assert lines["seoul"].next_run == lines["seoul"].next_run_in_airflow > day(1)
    assert (lines["producer"].next_run, lines["refilled"].next_run) == (None, None)
    assert [event.uri for event, _ in move.windward.query(assets.pending_events, "both")] == ["s3://shop/orders"]


def test_since_keeps_the_older_runs_that_scheduling_needs(move):
    move = move(stage="later")

    report = move.run(since=move.airflow.now + timedelta(days=400))

    assert [run.logical_date for run in move.windward.runs("ledger")] == [day(2), day(3)]
    assert len(move.windward.runs("seoul")) == 1
    assert report.skipped["runs before --since"] > 3
    assert all(line.next_run == line.next_run_in_airflow for line in report.dags if line.dag_id in ("seoul", "delta"))
    assert len(move.windward.query(assets.pending_events, "both")) == 1


def test_a_file_in_airflow_2_style_keeps_the_dates_that_airflow_3_gave_it(move):
    move = move("3.3.2-sqlite")
    source = (move.airflow.path / "dags/pipelines.py").read_text("utf-8")
    move.windward.write("pipelines.py", source.replace("schedule=None", "schedule_interval=None"))

    line = next(line for line in move.run().dags if line.dag_id == "plain")

    assert (line.next_run, line.due) == (line.next_run_in_airflow, 0)
    assert "read as Airflow 2" in line.note


def test_a_dag_with_its_own_timetable_keeps_its_place_and_shows_airflows_next_run(move):
    move = move()
    source = (move.airflow.path / "dags/pipelines.py").read_text("utf-8")
    own = "from airflow.timetables.base import Timetable\nclass Own(Timetable):\n"
    own += "    def next_dagrun_info(self, **_): ...\n"
    move.windward.write("pipelines.py", own + source.replace("timedelta(days=400)", "Own()"))

    line = next(line for line in move.run().dags if line.dag_id == "delta")

    assert f"own timetable will be asked for the next run, and Airflow's is {line.next_run_in_airflow:%F}" in line.note
    assert move.windward.dag("delta").last_interval.end == line.next_run_in_airflow


def test_runs_keep_the_tasks_that_they_had_and_get_their_graph_when_the_file_comes(move):
    move = move()
    airflow, windward = move.airflow, move.windward
    airflow.sql("UPDATE task_instance SET task_id = 'was_numbers' WHERE task_id = 'numbers'")
    airflow.sql("DELETE FROM task_instance WHERE dag_id = 'slow' AND task_id = 'begin'")
    (airflow.path / "dags").rename(airflow.path / "away")
    move.run()
    (airflow.path / "away").rename(airflow.path / "dags")

    move.run()

    tasks = {task.task_id: task for task in windward.query(dags.get_graph, windward.runs("showcase")[0].graph).tasks}
    assert sorted(tasks) == ["after", "broken", "choose", "double", "left", "right", "was_numbers"]
    assert (tasks["after"].upstream, tasks["double"].upstream) == (("broken",), ())
    assert windward.runs("slow")[0].graph == windward.dag("slow").graph
    assert {name: task.state for name, task in windward.tasks("slow").items()} == {"begin": "none", "wait": "none"}


def test_pickles_are_counted_and_never_loaded(move, tmp_path):
    move, witness = move(files=False), tmp_path / "unpickled"

    class Trap:
        def __reduce__(self):
            return open, (str(witness), "w")

    for key, protocol in (("day", 0), ("span", 5)):
        move.airflow.sql('UPDATE xcom SET value = ? WHERE "key" = ?', pickle.dumps(Trap(), protocol), key)
    move.airflow.sql("UPDATE dag_run SET conf = ? WHERE run_id IN ('tour', 'long')", pickle.dumps({"x": Trap()}))

    report = move.run()

    assert (report.skipped["pickled XComs"], report.skipped["confs that hold pickled objects"]) == (2, 2)
    assert report.counts["XComs"].new == move.airflow.sql("SELECT count(*) FROM xcom")[0][0] - 2
    assert move.windward.runs("slow")[0].state == "failed"
    assert not witness.exists()


def test_secrets_in_history_are_stored_encrypted(move):
    move = move(files=False)
    move.airflow.sql("UPDATE xcom SET value = ? WHERE \"key\" = 'digits'", b'"uses p@ss-word"')
    move.airflow.sql("UPDATE dag_run SET conf = ? WHERE run_id = 'tour'", pickle.dumps({"password": "hunter-two"}))

    move.run()

    stored = b"".join(path.read_bytes() for path in move.windward.home.iterdir() if path.is_file())
    assert move.windward.runs("showcase")[0].conf == {"password": "hunter-two"}
    assert [each for each in (b"p@ss-word", b"hunter-two", b"d2luZHdhcmQ") if each in stored] == []
