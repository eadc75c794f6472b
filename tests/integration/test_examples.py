"""The examples, as `make run` starts them."""

import contextlib
import sqlite3

import pytest

from support.instance import ROOT, WindwardInstance


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    with WindwardInstance(tmp_path_factory.mktemp("examples"), folder=ROOT / "examples") as instance:
        yield instance.start()


def first_run(windward, dag_id):
    run = windward.wait_for_runs(dag_id)[0]
    assert run.state == "success"
    return run.run_id


def test_every_example_loads_and_both_airflows_are_shown(windward):
    first_run(windward, "weather_etl"), first_run(windward, "xcom_tour")
    assert windward.import_errors() == {}
    assert {row["dialect"] for row in windward.rows("dags", "list")} == {2, 3}


def test_the_weather_catches_up_into_sqlite(windward):
    assert [run.state for run in windward.wait_for_runs("weather_etl", 5)] == ["success"] * 5

    with contextlib.closing(sqlite3.connect(windward.home / "examples/weather.db")) as db:
        days = db.execute("SELECT day, min(celsius) > -90 FROM weather GROUP BY day").fetchall()
    assert days == [(f"2024-03-0{day}", True) for day in range(1, 6)]
    assert "2024-03-05: " in windward.run("tasks", "logs", "weather_etl", "load").stdout


def test_typed_values_pass_from_task_to_task(windward):
    run_id = first_run(windward, "xcom_tour")
    assert "Harbour Café owes 18.15 for Monday 06 May" in windward.log("xcom_tour", "print_receipt", run_id)


def test_an_export_starts_the_report(windward):
    run_id = first_run(windward, "orders_report")
    assert run_id.startswith("asset_triggered__")
    assert "in revenue" in windward.log("orders_report", "report", run_id)


def test_the_price_list_is_published_when_it_is_whole(windward):
    assert "Publishing 3 prices" in windward.log(
        "price_list_publish", "publish", first_run(windward, "price_list_publish")
    )


def test_the_newsletter_takes_one_branch_and_cleans_up(windward):
    tasks = windward.tasks("newsletter", first_run(windward, "newsletter"))

    assert {tasks["weekday_edition"].state, tasks["weekend_edition"].state} == {"success", "skipped"}
    assert tasks["clean_up"].state == "success"
    windward.wait(lambda: not list(windward.home.glob("examples/draft-*")))


def test_the_briefing_waits_for_the_weather_and_the_orders(windward):
    assert "Everything for 2024-03-05 is in." in windward.log(
        "morning_briefing", "brief", first_run(windward, "morning_briefing")
    )


def test_sales_are_counted_for_each_region(windward):
    assert "450 in sales, from 4 regions" in windward.log(
        "regional_sales", "add_up", first_run(windward, "regional_sales")
    )


def test_the_rollup_waits_for_every_hour_and_then_triggers_the_mail(windward):
    assert "Every hour of 2024-03-01" in windward.log("rollup_mail", "write", first_run(windward, "rollup_mail"))
    assert "24 of 24 are done" in windward.log("daily_rollup", "hours_counted")


def test_a_large_value_a_secret_and_a_file_are_passed_on(windward):
    run_id = first_run(windward, "large_values")
    assert "149,997 kWh in all" in windward.log("large_values", "publish", run_id)
    assert "Calling the meters with ***" in windward.log("large_values", "download", run_id)
