"""Homes that real Airflow made, against what it noted and then did."""

from datetime import date, timedelta
from decimal import Decimal

import pendulum
import pytest

from windward.engine import run_creation
from windward.model.records import DeliveryStatus, TaskKey
from windward.model.states import TaskState
from windward.protocol import values
from windward.queries import plans
from windward.store import assets, runs, variables_and_connections, xcoms

from integration.airflow_import.recorded_homes import moment
from support import databases

HOMES = [
    "2.11.2-sqlite",
    "3.3.2-sqlite",
    "3.4.1-sqlite",
    pytest.param("3.3.2-to-3.4.1-sqlite", marks=pytest.mark.drill),
    pytest.param("3.4.1-postgres", marks=databases.POSTGRES.marks),
    pytest.param("2.7.3-sqlite", marks=pytest.mark.drill),
    *(
        pytest.param(f"{version}-{each.values[0]}", marks=each.marks)
        for version in ("2.11.2", "3.3.2")
        for each in (databases.POSTGRES, databases.MYSQL)
    ),
]


def next_run(case, dag_id):
    dag = case.windward.dag(dag_id)
    for interval in plans.upcoming_intervals(dag, case.airflow.now):
        if not case.windward.query(runs.for_interval, dag_id, interval):
            return run_creation.scheduled_run(dag, interval, case.airflow.now)
    return None


def with_only_select(airflow):
    """The URL of a login that may do nothing else."""
    name = airflow.url.rpartition("/")[2]
    login = name[:24]
    statements = {
        "postgres": [f"CREATE USER {login} PASSWORD 'reader'", f"GRANT pg_read_all_data TO {login}"],
        "mysql": [f"CREATE USER {login} IDENTIFIED BY 'reader'", f"GRANT SELECT ON {name}.* TO {login}"],
    }
    for statement in statements[airflow.kind]:
        airflow.sql(statement)
    return f"{airflow.url.partition('://')[0]}://{login}:reader@{airflow.url.rpartition('@')[2]}"


@pytest.mark.parametrize("name", HOMES)
def test_a_home_is_imported_completely_and_scheduling_continues_as_in_airflow(make_case, name):
    case = make_case(name)
    airflow, windward = case.airflow, case.windward
    first, files = airflow.runs(), airflow.files()

    report = case.run(database=with_only_select(airflow) if airflow.url else None)

    assert airflow.files() == files
    assert (report.conflicts, report.notes) == ([], [])
    assert case.runs() == {key: (*run[:3], run[3].replace("running", "queued")) for key, run in first.items()}
    assert all(windward.dag(line.dag_id).paused for line in report.dags)
    assert windward.dag("plain").spec.dialect == airflow.major
    check_secrets_and_pools(windward)
    check_the_showcase(windward)
    [(event, source)] = windward.query(assets.pending_events, "both")
    assert (event.uri, source.dag_id) == ("s3://shop/orders", "producer")
    delivery, created = windward.query(assets.deliveries_of_events, [event.id])[1]
    assert (delivery.dag_id, delivery.status, created.run_id) == (
        "consumer",
        DeliveryStatus.TRIGGERED,
        windward.runs("consumer")[0].run_id,
    )

    noted = airflow.sql(
        "SELECT dag_id, next_dagrun, next_dagrun_data_interval_start, next_dagrun_data_interval_end FROM dag"
    )
    coming = {dag_id: next_run(case, dag_id) for dag_id, *_ in noted}
    for dag_id, *dates in (row for row in noted if row[0] != "ledger"):  # At max_active_runs, its note can lag.
        run = coming[dag_id]
        ours = (run.logical_date, run.interval_start, run.interval_end) if run else (None,) * 3
        assert ours == tuple(map(moment, dates)), dag_id

    airflow.move_to("later")
    later = airflow.runs()
    for dag_id in ("ledger", "refilled"):
        made = min(key for key in later.keys() - first.keys() if key[0] == dag_id)
        run = coming[dag_id]
        assert ((dag_id, run.run_id), run.logical_date, run.interval_start, run.interval_end) == (
            made,
            *later[made][:3],
        )

    report = case.run(cut_over=True)

    assert case.runs() == {key: (*run[:3], run[3].replace("running", "queued")) for key, run in later.items()}
    assert report.counts["runs"].new == len(later) - len(first)
    assert [line.dag_id for line in report.dags if windward.dag(line.dag_id).paused] == ["dormant", "retired"]
    assert windward.query(variables_and_connections.variable_keys) == ["closed_from", "retry_seconds"]
    assert len(windward.query(assets.pending_events, "both")) == 1


def check_secrets_and_pools(windward):
    shop = windward.query(variables_and_connections.get_connection, "shop")
    assert (shop.conn_type, shop.host, shop.port, shop.login) == ("postgres", "db.example", 5433, "ann")
    assert (shop.password, shop.extra) == ("p@ss-word", '{"sslmode": "require"}')
    assert windward.query(variables_and_connections.get_variable, "api_token") == "tok-한글-123"
    assert windward.query(lambda tx: tx.exec_driver_sql("SELECT * FROM pool").all()) == [
        ("warehouse", 3, "Loads", True)
    ]


def check_the_showcase(windward):
    [run], tasks = windward.runs("showcase"), windward.tasks("showcase")
    assert (run.conf, run.note) == ({"city": "서울", "sizes": [1, 2.5, None, True]}, "확인 필요")
    assert [str(each.reason) for each in (run, tasks["right"])] == ["task broken failed", "skipped by task choose"]
    assert (tasks["after"].state, tasks["broken"].note) == (TaskState.UPSTREAM_FAILED, "known to fail")
    assert [(each.try_number, each.state) for each in windward.attempts("showcase", "broken")] == [
        (1, "failed"),
        (2, "failed"),
    ]
    assert (tasks["numbers"].result_length, tasks["choose"].skipped_task_ids) == (2, ["right"])

    def pulled(key, task_id="numbers", index=-1):
        return values.decode(windward.query(xcoms.get, TaskKey(run.id, task_id, index), key).value)

    expected = {
        "day": date(2024, 5, 6),
        "span": timedelta(minutes=90),
        "price": Decimal("1.25"),
        "set": {7},
        "moment": pendulum.datetime(2024, 5, 6, 7, 8, 9, tz="Asia/Seoul"),
        "pair": (1, "둘"),
        "digits": "123",
        "count": 5,
    }
    assert {key: pulled(key) for key in expected} == expected
    assert (pulled("moment").timezone_name, pulled("return_value", "double", 1)) == ("Asia/Seoul", 4)
