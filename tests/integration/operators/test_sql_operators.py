import json
from datetime import datetime

import pytest
from airflow.providers.common.sql.operators.generic_transfer import GenericTransfer
from airflow.providers.common.sql.operators.sql import (
    BranchSQLOperator,
    SQLCheckOperator,
    SQLColumnCheckOperator,
    SQLExecuteQueryOperator,
    SQLInsertRowsOperator,
    SQLIntervalCheckOperator,
    SQLTableCheckOperator,
    SQLThresholdCheckOperator,
    SQLValueCheckOperator,
)
from airflow.providers.common.sql.sensors.sql import SqlSensor
from airflow.providers.sqlite.operators.sqlite import SqliteOperator

from windward import DAG, AirflowException, AirflowFailException, BaseHook, PythonOperator, task

DATE = datetime(2024, 3, 8)


@pytest.fixture(autouse=True)
def db(airflow2, monkeypatch, tmp_path):
    for name in ("db", "other"):
        monkeypatch.setenv(
            f"AIRFLOW_CONN_{name.upper()}", json.dumps({"conn_type": "sqlite", "host": f"{tmp_path}/{name}.db"})
        )
        BaseHook.get_hook(name).run("CREATE TABLE t (n INTEGER, ds TEXT)")
    hook = BaseHook.get_hook("db")
    hook.insert_rows("t", [(1, "2024-03-01"), (2, "2024-03-08"), (3, "2024-03-08")])
    return hook


def dag_on_db():
    return DAG("d", schedule=None, default_args={"conn_id": "db"})


def state_of(kind, **arguments):
    with dag_on_db() as dag:
        kind(task_id="a", **arguments)
    return dag.test(DATE).state


def passes(kind, **arguments):
    try:
        kind(task_id="a", conn_id="db", **arguments).execute({})
    except AirflowException:
        return False
    return True


def test_a_query_and_its_parameters_may_be_template_files(tmp_path):
    (tmp_path / "q.sql").write_text("SELECT n FROM t WHERE ds = '{{ ds }}' AND ds = :day AND n > :least")
    (tmp_path / "p.json").write_text('{"day": "{{ ds }}", "least": 2}')
    seen = []
    with DAG("d", schedule=None) as dag:
        query = SqliteOperator(task_id="a", sqlite_conn_id="db", sql="q.sql", parameters="p.json")
        task(lambda rows: seen.extend(map(tuple, rows)), task_id="b")(query.output)

    assert (dag.test(DATE).state, seen) == ("success", [(3,)])


def test_the_output_processor_gets_every_result_with_its_columns():
    def named(results, descriptions):
        return [{columns[0][0]: rows[0][0]} for rows, columns in zip(results, descriptions, strict=True)]

    query = SQLExecuteQueryOperator(task_id="a", conn_id="db", sql=["SELECT 1 a", "SELECT 2 b"], output_processor=named)

    assert query.execute({}) == [{"a": 1}, {"b": 2}]


@pytest.mark.parametrize(
    ("conn_id", "advice"),
    [
        ("bd", "There is no connection"),
        ("othr", "Did you mean 'other'"),
        pytest.param("web", "runs no SQL", marks=pytest.mark.built_in),
    ],
)
def test_a_wrong_connection_is_explained(monkeypatch, conn_id, advice):
    monkeypatch.setenv("AIRFLOW_CONN_WEB", "http://127.0.0.1")

    with pytest.raises(AirflowException, match=advice):
        SQLExecuteQueryOperator(task_id="a", conn_id=conn_id, sql="SELECT 1").execute({})


@pytest.mark.parametrize(
    ("values", "holds"), [("1, 'a'", True), ("1, 0", False), ("NULL", False), ("1 WHERE 0", False)]
)
def test_a_check_needs_a_row_of_true_values(values, holds):
    assert passes(SQLCheckOperator, sql=f"SELECT {values}") is holds


def test_a_check_can_fail_without_retries():
    with pytest.raises(AirflowFailException):
        SQLCheckOperator(task_id="a", conn_id="db", sql="SELECT 0", retry_on_failure=False).execute({})


@pytest.mark.parametrize(
    ("values", "wanted", "tolerance", "holds"),
    [
        ("1, 1.0", "1", None, True),
        ("90, 110", 100, 0.1, True),
        ("111", 100, 0.1, False),
        ("-105", -100, 0.1, True),
        ("'a'", "a", None, True),
        ("'a'", 1, None, False),
    ],
)
def test_a_value_check_compares_within_its_tolerance(values, wanted, tolerance, holds):
    assert passes(SQLValueCheckOperator, sql=f"SELECT {values}", pass_value=wanted, tolerance=tolerance) is holds


@pytest.mark.parametrize(
    ("value", "holds"),
    [("0", True), ("3", True), ("4", False), pytest.param("NULL", False, marks=pytest.mark.built_in)],
)
def test_a_threshold_is_a_number_or_a_query(value, holds):
    bounds = {"min_threshold": 0, "max_threshold": "SELECT MAX(n) FROM t"}

    assert passes(SQLThresholdCheckOperator, sql=f"SELECT {value}", **bounds) is holds


@pytest.mark.parametrize(
    ("limits", "options", "state"),
    [
        ({"COUNT(*)": 2.1}, {}, "success"),
        ({"COUNT(*)": 2}, {}, "failed"),
        ({"COUNT(*)": 1.1}, {"ratio_formula": "relative_diff"}, "success"),
        ({"COUNT(*)": 1.1}, {"days_back": 3}, "success"),
        ({"COUNT(*)": 9}, {"days_back": 3, "ignore_zero": False}, "failed"),
    ],
)
def test_an_interval_check_compares_the_runs_day_with_an_earlier_one(limits, options, state):
    assert state_of(SQLIntervalCheckOperator, table="t", metrics_thresholds=limits, **options) == state


@pytest.mark.parametrize(
    ("check", "options", "holds"),
    [
        ({"less_than": 3, "tolerance": 0.1}, {}, True),
        ({"equal_to": 3.2, "tolerance": 0.1}, {}, True),
        ({"greater_than": 3, "leq_to": 9}, {}, False),
        pytest.param(
            {"equal_to": 2, "partition_clause": "n = 2 OR n = 3"},
            {"partition_clause": "n < 3"},
            True,
            marks=pytest.mark.built_in,
        ),
        ({"equal_to": 0}, {"partition_clause": "n > 9"}, True),
        ({"equal_to": 0}, {"partition_clause": "n > 9", "accept_none": False}, False),
    ],
)
def test_a_column_check_heeds_tolerances_and_partitions(check, options, holds):
    assert passes(SQLColumnCheckOperator, table="t", column_mapping={"n": {"max": check}}, **options) is holds


@pytest.mark.parametrize(
    ("measures", "advice"),
    [
        ({"nul_check": {"equal_to": 0}}, "Did you mean 'null_check'"),
        ({"max": {"less_then": 1}}, "Did you mean 'less_than'"),
        ({"max": {"equal_to": 1, "geq_to": 1}}, "either equal_to"),
        ({"max": {"geq_to": 3, "less_than": 3}}, "cannot be both"),
    ],
)
@pytest.mark.built_in
def test_a_column_check_that_makes_no_sense_is_rejected_at_once(measures, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        SQLColumnCheckOperator(task_id="a", table="t", column_mapping={"n": measures})


@pytest.mark.parametrize("accept_none", [False, True])
@pytest.mark.built_in
def test_a_table_check_on_no_rows_holds_only_if_that_is_accepted(accept_none):
    options = {"checks": {"positive": {"check_statement": "n > 0"}}, "partition_clause": "n > 9"}

    assert passes(SQLTableCheckOperator, table="t", accept_none=accept_none, **options) is accept_none


@pytest.mark.parametrize(("value", "followed"), [("7", ["yes"]), ("'Off'", ["no"]), ("'maybe'", []), ("NULL", [])])
def test_a_branch_follows_the_truth_of_the_first_value(value, followed):
    ran = []
    with dag_on_db() as dag:
        branch = BranchSQLOperator(
            task_id="a", sql=f"SELECT {value}", follow_task_ids_if_true=["yes"], follow_task_ids_if_false=["no"]
        )
        branch >> [PythonOperator(task_id=name, python_callable=ran.append, op_args=[name]) for name in ("yes", "no")]

    assert (dag.test(DATE).state, ran) == ("success" if followed else "failed", followed)


@pytest.mark.built_in
def test_inserted_rows_may_come_from_a_task_and_are_never_rendered(db):
    with dag_on_db() as dag:
        made = task(lambda: [[4]], task_id="make")()
        SQLInsertRowsOperator(
            task_id="a",
            table_name="t",
            rows=made,
            rows_processor=lambda rows, ds: [(*row, ds) for row in rows],
            preoperator="DELETE FROM t",
        ) >> SQLInsertRowsOperator(task_id="b", table_name="t", rows=[(5, "{{ x }}.sql")])

    assert dag.test(DATE).state == "success"
    assert db.get_records("SELECT * FROM t") == [(4, "2024-03-08"), (5, "{{ x }}.sql")]


@pytest.mark.parametrize("options", [{}, {"page_size": 2}, {"page_size": 1, "deferrable": True}])
@pytest.mark.parametrize("end", ["", pytest.param(" -- all", marks=pytest.mark.built_in)])
def test_a_transfer_copies_every_row_once(db, options, end):
    state = state_of(
        GenericTransfer,
        sql=f"SELECT * FROM t ORDER BY n{end}",
        source_conn_id="db",
        destination_conn_id="other",
        destination_table="copy",
        preoperator="CREATE TABLE copy (n INTEGER, ds TEXT)",
        **options,
    )

    assert state == "success"
    assert BaseHook.get_hook("other").get_records("SELECT * FROM copy") == db.get_records("SELECT * FROM t")


@pytest.mark.parametrize("options", [{}, {"mode": "reschedule"}, {"deferrable": True}])
def test_a_sensor_asks_until_the_answer_satisfies_it(db, options):
    def enough(count):
        db.insert_rows("t", [(0, "")])
        return count == 5

    assert state_of(SqlSensor, sql="SELECT COUNT(*) FROM t", success=enough, poke_interval=0.01, **options) == "success"
    assert db.get_first("SELECT COUNT(*) FROM t") == (6,)


def test_a_sensor_waits_on_nothing_or_zero_unless_told_to_fail():
    def poke(sql, **options):
        return SqlSensor(task_id="a", conn_id="db", sql=f"SELECT {sql}", **options).poke({})

    assert [poke("1"), poke("0"), poke("NULL"), poke("1 WHERE 0")] == [True, False, False, False]
    with pytest.raises(AirflowException, match=r"(?i)no row"):
        poke("1 WHERE 0", fail_on_empty=True)
    with pytest.raises(AirflowException, match=r"(gave|met\. self\.failure\()\s?2"):
        poke("1, 2", selector=lambda row: row[1], failure=lambda value: value == 2)
