"""A restricted transaction returns no row of a hidden DAG, whatever the statement."""

import asyncio
import contextlib
import json
import re
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from fastapi import FastAPI

from windward.model.access import Permission, TokenKind, User
from windward.model.assets import AssetSpec, AssetUpdated
from windward.model.connections import ConnectionSpec
from windward.model.ids import digest
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import DeliveryStatus
from windward.model.schedules import DeltaIntervalSchedule, Never, Timing
from windward.model.spec import AssetUse, DagSpec, GraphSpec, TaskSpec
from windward.model.states import CallbackEvent, RunState, RunType, TaskState
from windward.queries import lookups, visibility
from windward.secrets.masking import Masker
from windward.settings import load_settings
from windward.store import dags, runs
from windward.store.db import schema
from windward.store.variables_and_connections import set_connection, set_variable
from windward.web.app import create_app
from windward.web.core.context import AppState
from windward.web.core.security import Ctx, Router

from support.instance import ROOT
from support.sample_rows import FAR_FUTURE, add

TABLES = schema.metadata.tables
#: A restricted transaction cannot read these at all.
UNREADABLE = {
    *("asset_state", "code_version", "import_memo", "imported_event", "imported_run", "inbox", "log_folder"),
    *("log_object", "log_piece", "scratch", "set_aside", "source", "stale_log", "bulk_command", "bulk_chunk"),
    *("event", "event_cursor"),
}
FILTERED = sorted(TABLES.keys() - UNREADABLE - visibility.SHARED_TABLES)


def user(role):
    return User(username="ada", roles=[role], created_at=FAR_FUTURE)


def add_dag(tx, number, dag_id, access_control):
    """Add a DAG with one row in every table that is filtered."""
    key, uri = f"{number:032}", f"s3://{dag_id}"
    outlet = AssetUse(asset=AssetSpec(uri, dag_id), role="outlet", task_id=f"emit_{dag_id}")
    spec = DagSpec(
        dag_id=dag_id, dialect=2, timing=Timing(schedule=Never()), access_control=access_control, assets=(outlet,)
    )
    common = {"dag_id": dag_id, "path": f"/{dag_id}.py", "uri": uri, "graph": key, "digest": key, "blob": key}
    common |= dict.fromkeys(("run", "backfill", "event", "partition"), number)
    special = {
        "dag": {"spec": spec},
        "graph": {"spec": GraphSpec(tasks=())},
        "audit": {"event": "pause"},
        "callback": {"event": CallbackEvent.SUCCESS},
        "blob": {"task_id": None},
    }
    for table in schema.metadata.sorted_tables:
        if table.name in FILTERED:
            given = {name: value for name, value in common.items() if name in table.c}
            if "id" in table.c:
                given["id"] = key if isinstance(table.c.id.type, sa.String) else number
            add(tx, table, **given | special.get(table.name, {}))


@pytest.fixture
def filled(store):
    with store.write() as tx:
        add_dag(tx, 1, "open", {})
        add_dag(tx, 2, "payroll", {"finance": ("read",)})
    return store


@contextlib.contextmanager
def reading_as(store, role):
    with store.read() as tx:
        visibility.restrict(tx, user(role))
        yield tx


def count(tx, table):
    return tx.scalar(sa.select(sa.func.count()).select_from(table))


def add_users(store, *roles):
    """Add a user for each role. The role is also the user's name and token."""
    with store.write() as tx:
        for role in roles:
            add(tx, schema.account, username=role, roles=[role])
            add(tx, schema.token, id=digest(role), username=role, kind=TokenKind.API)


def get(app, path, token):
    """Return the body of a successful response of an ASGI application."""
    headers, sent = [(b"authorization", f"Bearer {token}".encode())], asyncio.Queue()
    request = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": headers}
    asyncio.run(app(request, None, sent.put))
    assert sent.get_nowait()["status"] == 200
    return sent.get_nowait()["body"]


@pytest.mark.parametrize(("role", "index"), [("Op", 0), ("finance", 1)])
def test_each_table_gives_only_the_rows_of_visible_dags(filled, role, index):
    def keys(tx):
        primary_keys = {name: TABLES[name].primary_key for name in FILTERED}
        return {name: tx.execute(sa.select(*key).order_by(*key)).all() for name, key in primary_keys.items()}

    with filled.read() as everything, reading_as(filled, role) as tx:
        stored = keys(everything)
        assert {len(rows) for rows in stored.values()} == {2}
        assert keys(tx) == {name: [rows[index]] for name, rows in stored.items()}


def test_joins_subqueries_aliases_and_unions_are_filtered(filled):
    run, task = schema.run, schema.task_instance
    other = run.alias()
    statements = [
        sa.select(task.c.run).join(run),
        sa.select(other.c.id),
        sa.select(sa.select(sa.func.max(run.c.id)).scalar_subquery()),
        sa.select(sa.select(task.c.run).subquery()),
        sa.select(run.c.id).union(sa.select(task.c.run)),
        sa.select(sa.case((sa.exists().where(task.c.run == 2), 2), else_=1)),
        sa.select(sa.func.count()).select_from(run.join(other, sa.true())),
    ]

    with reading_as(filled, "Op") as tx:
        assert [tx.scalars(statement).all() for statement in statements] == [[1]] * len(statements)
        assert list(runs.latest_by_dag(tx)) == ["open"]


def test_what_cannot_be_filtered_is_rejected(filled):
    statements = [sa.select(TABLES[name]) for name in UNREADABLE]
    statements += [sa.text("SELECT * FROM run"), schema.pool.delete()]

    with reading_as(filled, "Op") as tx:
        for statement in statements:
            with pytest.raises(visibility.RestrictedReadError):
                tx.execute(statement)


def test_an_event_without_a_run_is_hidden_by_its_task_or_its_asset(filled):
    with filled.write() as tx:
        add(tx, schema.asset_event, id=3, uri="s3://open", task_id="emit_payroll")
        add(tx, schema.asset_event, id=4, uri="s3://payroll")
        add(tx, schema.asset_event, id=5, uri="s3://open")

    with reading_as(filled, "Op") as tx:
        assert sorted(tx.scalars(sa.select(schema.asset_event.c.id))) == [1, 5]


def test_a_damaged_spec_does_not_make_its_dag_visible(filled):
    with filled.write() as tx:
        tx.execute(sa.text("""UPDATE dag SET spec = '{"grants":{"fin' WHERE dag_id = 'payroll'"""))

    with reading_as(filled, "Op") as tx:
        assert tx.scalars(sa.select(schema.run.c.dag_id)).all() == ["open"]


def test_the_restriction_ends_with_its_transaction(filled):
    with reading_as(filled, "Op") as tx:
        with visibility.unrestricted(tx):
            assert count(tx, schema.run) == 2
        assert count(tx, schema.run) == 1
    with filled.read() as tx:
        assert count(tx, schema.run) == 2


@pytest.mark.parametrize(("role", "checks"), [("Admin", 0), ("Viewer", 2)])
def test_the_statements_of_a_user_who_sees_everything_are_unchanged(store, role, checks):
    statements = []
    with store.write() as tx:
        add_dag(tx, 1, "open", {"Viewer": ("read",)})

    with store.read() as tx:
        sa.event.listen(tx, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))
        visibility.restrict(tx, user(role))
        assert count(tx, schema.run) == 1

    assert (len(statements), statements[-1].split()[0]) == (checks + 1, "SELECT")


def test_a_route_that_filters_nothing_leaks_nothing(filled):
    app = FastAPI()
    app.state.app = AppState(load_settings(), filled, SimpleNamespace(masker=Masker()))
    router = Router()

    @router.get("/careless", Permission.READ)
    def careless(ctx: Ctx):
        return sorted(run.dag_id for run in runs.live_runs(ctx.tx))

    app.include_router(router.api_router)
    add_users(filled, "Admin", "Op", "finance")

    def seen_by(role):
        return json.loads(get(app, "/careless", role))

    assert [seen_by(role) for role in ("Admin", "Op", "finance")] == [["open", "payroll"], ["open"], ["payroll"]]


def test_no_route_opens_a_transaction_of_its_own():
    sources = (ROOT / "src/windward/web").rglob("*.py")
    opening = [path.name for path in sources if re.search(r"store\.(read|write)\w*\(", path.read_text())]

    assert opening == ["context.py"]


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("/", ["Paused: 2 runs due", "1 partition without a run", "work: running", "pool_{}"]),
        ("/api/v2/dags/~/dagVersions", ["waiting_{}"]),
        ("/api/v2/dags/~/dagRuns", ["waiting_{}"]),
        ("/api/v2/connections", ["host_{}"]),
        ("/admin/connections", ["host_{}"]),
        ("/api/v2/variables", ["value_{}"]),
        ("/admin/variables", ["value_{}"]),
        ("/api/v2/assets/events", ['"run_id":"run_{}"']),
        ("/api/v2/eventLogs", ['"logical_date":"2106']),
    ],
)
def test_a_list_makes_no_query_for_each_row(store, path, shown):
    server = SimpleNamespace(masker=Masker(), worker_api=None, heartbeat=time.monotonic(), scheduler_error=None)
    server.is_leader = False
    app, statements = create_app(AppState(load_settings(), store, server)), []
    orders, day, start = AssetUpdated("uri:s3://orders"), timedelta(days=1), datetime(2024, 1, 1, tzinfo=UTC)
    timings = {
        "waiting": Timing(schedule=Never(), assets=orders),
        "partitioned": Timing(schedule=Never(), assets=orders, mappers="digest"),
        "paused": Timing(schedule=DeltaIntervalSchedule(day), start=start, end=start + 2 * day, catchup=True),
        "active": Timing(schedule=Never()),
        "blocked": Timing(schedule=Never()),
    }
    add_users(store, "Admin")

    def add_rows(tx, number):
        for kind, timing in timings.items():
            spec = DagSpec(dag_id=f"{kind}_{number}", dialect=2, timing=timing)
            add(tx, schema.dag, dag_id=spec.dag_id, spec=spec, paused=kind == "paused")
        dag_id, run_id, ended = f"waiting_{number}", f"run_{number}", {"state": RunState.SUCCESS, "ended_at": start}
        add(tx, schema.run, id=number, dag_id=dag_id, run_id=run_id, logical_date=FAR_FUTURE, conf={}, **ended)
        manual = {"run_type": RunType.MANUAL, "logical_date": start}
        add(tx, schema.run, id=100 + number, dag_id=f"paused_{number}", conf={}, **manual, **ended)
        add(tx, schema.run, id=200 + number, dag_id=f"active_{number}", state=RunState.RUNNING, conf={})
        for task_id, state in (("work", TaskState.RUNNING), ("after", TaskState.NONE)):
            add(tx, schema.task_instance, run=200 + number, task_id=task_id, map_index=-1, state=state)
        add(tx, schema.run, id=300 + number, dag_id=f"blocked_{number}", state=RunState.RUNNING, conf={})
        no_pool = {"state": TaskState.SCHEDULED, "reason": Reason(ReasonCode.POOL_MISSING, f"pool_{number}")}
        add(tx, schema.task_instance, run=300 + number, task_id="work", map_index=-1, **no_pool)
        for version in (1, 2):
            add(tx, schema.dag_version, dag_id=dag_id, number=version)
        add(tx, schema.asset_partition, id=number, dag_id=f"partitioned_{number}")
        add(tx, schema.asset_event, id=number, extra={})
        add(tx, schema.delivery, event=number, dag_id=dag_id, run=number, fate=DeliveryStatus.TRIGGERED)
        add(tx, schema.audit, dag_id=dag_id, run_id=run_id, event="pause", detail="{}")
        set_connection(tx, dag_id, ConnectionSpec(conn_id=dag_id, host=f"host_{number}"))
        set_variable(tx, dag_id, f"value_{number}", None)

    def count_statements(numbers):
        with store.write() as tx:
            for number in numbers:
                add_rows(tx, number)
        statements.clear()
        body = get(app, path, "Admin").decode()
        assert [text for text in shown if text.format(number) not in body] == []
        return len(statements)

    sa.event.listen(store._engine, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))

    assert count_statements(range(1, 3)) == count_statements(range(3, 10))


def test_the_graph_cache_is_limited_by_size_even_if_graphs_have_few_tasks(store, monkeypatch):
    monkeypatch.setattr(lookups, "MAX_CACHED_BYTES", 250_000)
    specs = [GraphSpec(tasks=(TaskSpec(task_id=name, operator="", doc="x" * 100_000),)) for name in "abc"]
    with store.write() as tx:
        for spec in specs:
            dags.put_graph(tx, dags.graph_digest(spec), spec)
        first, _, last = [lookups.get_graph(tx, dags.graph_digest(spec)) for spec in specs]

        assert lookups.get_graph(tx, dags.graph_digest(specs[2])) is last
        assert lookups.get_graph(tx, dags.graph_digest(specs[0])) is not first
