"""Tests of weather_etl.py. Run them with `pytest examples/tests`: they need no server, database or settings."""

from pathlib import Path

from windward.testing import Fail

WEATHER = Path(__file__).parent.parent / "weather_etl.py"
READINGS = [
    {"hour": 0, "celsius": 4.5},
    {"hour": 1, "celsius": None},
    {"hour": 2, "celsius": -999},
    {"hour": 3, "celsius": 7.0},
]


def test_gaps_and_glitches_are_not_loaded(dag_kit):
    run = dag_kit.run(WEATHER, logical_date="2024-03-02", replace={"fetch": READINGS})

    assert run.state == "success"
    assert [row["hour"] for row in run["clean"].result] == [0, 3]
    assert "WHERE day = '2024-03-02'" in run["load"].rendered["templates_dict"]["summary"]
    assert "2 readings, from 4.5 to 7.0" in run["load"].log


def test_a_day_can_be_loaded_twice(dag_kit):
    dag_kit.run(WEATHER, logical_date="2024-03-02", replace={"fetch": READINGS})
    again = dag_kit.run(WEATHER, logical_date="2024-03-02", replace={"fetch": READINGS})

    assert "2 readings" in again["load"].log


def test_a_short_outage_is_retried(dag_kit):
    run = dag_kit.run(WEATHER, replace={"fetch": Fail(ConnectionError("no route"), times=2)})

    assert (run.state, run["fetch"].tries) == ("success", 3)


def test_nothing_is_loaded_while_the_station_is_down(dag_kit):
    run = dag_kit.run(WEATHER, replace={"fetch": ConnectionError("no route")})

    assert run.states == {"fetch": "failed", "clean": "upstream_failed", "load": "upstream_failed"}
    assert isinstance(run["fetch"].error, ConnectionError)
