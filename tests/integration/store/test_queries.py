"""The same question has the same answer on every database."""

from datetime import UTC, datetime, timedelta, timezone

import pytest
import sqlalchemy as sa

from windward.model.records import TaskKey
from windward.model.states import RunState, TaskState
from windward.protocol.task_api import GetXComs
from windward.queries import listings, runs as summaries
from windward.queries.listings import Op, Search
from windward.store import auth, backfills, retention, runs, variables_and_connections, xcoms
from windward.store.db import schema
from windward.store.db.columns import Now

from support.sample_rows import FAR_FUTURE, UNUSUAL_TEXT, add

#: U+FFFD comes before an emoji by code point, and after it in UTF-16.
NAMES = ["load", "Load", "load ", "löad", "_load", "적재", "적재 ", "🚚", "🚛", "\ufffd"]
NAMES += ["a\\b", "a\0b", "a\1\2b", "a/b", "a"]
TICK = timedelta(microseconds=1)


@pytest.fixture
def tx(store):
    with store.write() as tx:
        add(tx, schema.dag, dag_id="d")
        yield tx


def add_run(tx, key, **given):
    add(tx, schema.run, **{"id": key, "dag_id": "d", "run_id": str(key)} | given)


def add_named_runs(tx):
    for key, name in enumerate(NAMES):
        add_run(tx, key, run_id=name)


def run_ids(tx, search):
    return [run.run_id for run in listings.runs(tx, search).rows]


def test_names_stay_distinct_and_intact_and_sort_by_code_point(tx, store):
    add_named_runs(tx)
    for name in NAMES:
        variables_and_connections.set_variable(tx, name, name, description=name)

    assert variables_and_connections.variable_keys(tx) == run_ids(tx, Search(order=["run_id"])) == sorted(NAMES)
    assert variables_and_connections.variable_descriptions(tx) == {name: name for name in NAMES}
    assert [runs.by_run_id(tx, "d", name).id for name in NAMES] == list(range(len(NAMES)))
    assert (
        runs.by_run_id(tx, "D", "load") is runs.by_run_id(tx, "d ", "load") is runs.by_run_id(tx, "d\0", "load") is None
    )


def test_the_longest_keys_fit_in_the_widest_characters(tx):
    name, key = "🚚" * 250, "🚚" * 512
    add(tx, schema.dag, dag_id=name)
    add_run(tx, 1, dag_id=name, run_id=name, partition_key=name)

    xcoms.put(tx, TaskKey(1, name), key, bytes(range(256)), 1, FAR_FUTURE)

    assert xcoms.get(tx, TaskKey(1, name), key).value == bytes(range(256))
    assert xcoms.head(tx, TaskKey(1, name), key, 200) == bytes(range(200))


@pytest.mark.parametrize(
    ("how", "text", "found"),
    [
        (Op.LIKE, "LOAD", ["load", "Load", "load ", "_load"]),
        (Op.LIKE, "ö|🚚", ["löad", "🚚"]),
        (Op.LIKE, "적_", ["적재", "적재 "]),
        (Op.LIKE, "\\", ["a\\b"]),
        (Op.LIKE, "/", ["a/b"]),
        (Op.LIKE, "' OR 1=1 --", []),
        (Op.PREFIXED, "lo", ["load", "load "]),
        (Op.PREFIXED, "_|적", ["_load", "적재", "적재 "]),
    ],
)
def test_patterns_match_alike(tx, how, text, found):
    add_named_runs(tx)

    assert run_ids(tx, Search().where("run_id", how, text)) == found


def test_times_are_kept_to_the_microsecond_from_year_1_to_9999(tx):
    seoul = FAR_FUTURE.astimezone(timezone(timedelta(hours=9)))
    times = [
        datetime.min.replace(tzinfo=UTC),
        FAR_FUTURE - TICK,
        seoul,
        FAR_FUTURE + TICK,
        datetime.max.replace(tzinfo=UTC),
    ]
    for key, time in enumerate(times):
        add_run(tx, key, logical_date=time, run_after=time)

    assert [run.logical_date for run in runs.list_runs(tx, "d")] == times[::-1]
    assert [run.id for run in runs.list_runs(tx, "d", start=FAR_FUTURE, end=FAR_FUTURE)] == [2]
    assert [run.id for run in summaries.runs_after(tx, runs.by_logical_date(tx, "d", FAR_FUTURE), 9)] == [3, 4]
    assert [date for date, *_ in summaries.states_by_date(tx, "d", times[0], FAR_FUTURE)] == times[:2]


def test_the_databases_clock_is_in_utc(tx):
    assert abs(tx.scalar(sa.select(Now())) - datetime.now(UTC)) < timedelta(minutes=10)


@pytest.mark.parametrize("field", ["start_date", "duration", "logical_date"])
@pytest.mark.parametrize("sign", ["", "-"])
def test_what_is_missing_sorts_first_by_offset_and_by_cursor(tx, field, sign):
    for key, ticks in enumerate([2, None, 1, None, 3]):
        time = ticks and FAR_FUTURE + ticks * TICK
        ended = {"state": RunState.SUCCESS, "ended_at": FAR_FUTURE + 2 * ticks * TICK} if ticks else {}
        add_run(tx, key, started_at=time, logical_date=time, **ended)
    paged, cursor = [], ""
    while cursor is not None:
        page = listings.runs(tx, Search(order=[sign + field], limit=1, cursor=cursor))
        paged, cursor = [*paged, *(run.run_id for run in page.rows)], page.next_cursor

    assert paged == run_ids(tx, Search(order=[sign + field])) == list("13204")[:: -1 if sign else 1]


def test_tasks_sort_by_their_operators_code_points(tx):
    add_run(tx, 1, graph="g")
    for name in "aB":
        add(tx, schema.task_instance, task_id=name)

    page = listings.task_instances(tx, Search(order=["operator"]), operators={name: {"g": [name]} for name in "aB"})

    assert [task.task_id for _, task in page.rows] == ["B", "a"]


def test_durations_are_exact_floats(tx):
    add_run(
        tx,
        1,
        started_at=FAR_FUTURE,
        state=RunState.SUCCESS,
        ended_at=FAR_FUTURE + timedelta(days=40, microseconds=900_001),
    )
    for index, ticks in enumerate([2, 4]):
        ran = {"state": TaskState.SUCCESS, "started_at": FAR_FUTURE, "ended_at": FAR_FUTURE + ticks * TICK}
        add(tx, schema.attempt, task_id="t", map_index=index, **ran)

    assert summaries.durations(tx, [1], ["t"]) == {"t": [3 * TICK]}
    assert run_ids(tx, Search.of(duration=3_456_000.900001)) == ["1"]
    assert run_ids(tx, Search().where("duration", Op.LT, float("inf"))) == ["1"]
    assert run_ids(tx, Search().where("duration", Op.LT, float("nan"))) == []


def test_numbers_beyond_32_bits_are_stored_or_match_nothing(tx):
    add_run(tx, 2**40)
    add(tx, schema.task_instance, run=2**40, max_tries=2**40)

    assert [task.max_tries for task in runs.task_instances(tx, 2**40)] == [2**40]
    assert listings.task_instances(tx, Search.of(map_index=2**40)).rows == []
    assert listings.runs(tx, Search(offset=2**40, limit=2**40)).total == 1
    assert backfills.by_id(tx, 2**70) is None


def test_rows_of_megabytes_can_be_sorted(tx):
    for key in range(3):
        add_run(tx, key, conf={"text": "가" * 200_000}, note="가" * 400_000, queued_at=FAR_FUTURE - key * TICK)

    found = listings.runs(tx, Search(order=["updated_at"])).rows

    assert [run.id for run in found] == [2, 1, 0]
    assert {(len(run.conf["text"]), len(run.note)) for run in found} == {(200_000, 400_000)}


def test_each_dag_has_its_latest_runs(tx):
    add(tx, schema.dag, dag_id="D")
    add(tx, schema.dag, dag_id="never")
    for key, ticks in enumerate([5, 1, 5, 3]):
        add_run(tx, key, run_after=FAR_FUTURE + ticks * TICK)
    add_run(tx, 9, dag_id="D")

    def latest(*given):
        return {name: [run.id for run in some] for name, some in runs.latest_by_dag(tx, *given).items()}

    assert latest() == {"d": [2], "D": [9]}
    assert latest(3) == {"d": [3, 0, 2], "D": [9]}
    assert latest(3, ["D", "never"]) == {"D": [9]}


def test_an_xcom_of_a_dated_run_comes_before_one_of_a_run_with_no_date(tx):
    for key, date in enumerate([FAR_FUTURE, None]):
        add_run(tx, key, logical_date=date)
        xcoms.put(tx, TaskKey(key, "t"), "k", str(key).encode(), key, FAR_FUTURE)

    found = xcoms.find(tx, GetXComs(dag_id="d", run_id="1", task_ids=["t"], key="k", up_to=FAR_FUTURE, all_runs=True))

    assert [row.value for row in found] == [b"0", b"1"]


def test_an_audit_entry_takes_names_of_any_length(tx):
    auth.add_audit_entry(tx, FAR_FUTURE, "가" * 300, "event", run_id="가" * 300)

    assert [(each.actor, each.run_id) for each in listings.audit_entries(tx, Search()).rows] == [("가" * 250,) * 2]


@pytest.mark.parametrize(
    "second",
    [
        {"run_id": "1"},
        {"logical_date": FAR_FUTURE},
        {"dag_id": "D"},
        {"state": RunState.SUCCESS},
        {"ended_at": FAR_FUTURE},
    ],
    ids=lambda given: next(iter(given)),
)
def test_constraints_hold_and_a_violation_is_not_reported_as_an_outage(store, second):
    with store.write() as tx:
        add(tx, schema.dag, dag_id="d")
        add_run(tx, 1, logical_date=FAR_FUTURE)

    with pytest.raises(sa.exc.DBAPIError), store.write() as tx:
        add_run(tx, 2, **second)


def test_deleting_a_dag_deletes_its_rows_and_orphans_its_files(store):
    links = {"run": 1, "task_id": UNUSUAL_TEXT, "map_index": 1, "key": UNUSUAL_TEXT, "dag_id": UNUSUAL_TEXT}
    with store.write() as tx:
        for table in schema.metadata.sorted_tables:
            if table is not schema.owner:
                add(tx, table, **{name: value for name, value in links.items() if name in table.c})

        retention.delete_dag(tx, UNUSUAL_TEXT)
        for rows in retention.unused_rows(FAR_FUTURE + TICK):
            retention.delete_page(tx, rows)

        left = {table.name for table in schema.metadata.sorted_tables if tx.execute(sa.select(table)).first()}
        assert not left & {"run", "task_instance", "xcom", "delivery", "asset_event", "asset_event_key", "backfill"}
        assert [tx.scalar(sa.select(table.c.run.is_(None))) for table in (schema.blob, schema.scratch)] == [True, True]
        assert retention.has_orphans(tx)
