"""Cosmos on a real server, with a dbt project on DuckDB. These need the package index.

The expected states, tries and events are those of Airflow 3.4.1 for the same files.
"""

import contextlib
import json
import re
import sys
from pathlib import Path

import pytest

from windward.model.assets import uri_key
from windward.operators.virtualenv.environments import find_uv
from windward.protocol.commands import TriggerDagRun
from windward.store import assets, runs

from support.instance import ROOT, WindwardInstance
from system.providers.environment import call

pytestmark = pytest.mark.xdist_group("dbt")

HERE = Path(__file__).parent
EXAMPLE = ROOT / "examples/dbt_shop"
CONSTRAINTS = HERE / "constraints.txt"
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "AIRFLOW__COSMOS__ENABLE_TELEMETRY": "False"}
MODELS = ("orders", "totals")
NODES = ("raw_orders_seed", "orders.run", "orders.test", "totals_run")
PRODUCER = "dbt_producer_watcher"
OK, FAILED, BLOCKED = "success", "failed", "upstream_failed"

#: For each DAG: the state of its run, the states of `NODES`, and the models whose consumers start.
EXPECTED = {
    "local": (OK, [OK, OK, OK, OK], MODELS),
    "retried_group": (OK, [OK, OK, OK, OK], MODELS),
    "virtualenv": (OK, [OK, OK, OK, OK], MODELS),
    "bad_model": (FAILED, [OK, FAILED, BLOCKED, BLOCKED], ()),
    "bad_test": (FAILED, [OK, OK, FAILED, BLOCKED], ("orders",)),
    "watcher": (OK, [OK, OK, OK, OK], MODELS),
    "watcher_group": (OK, [OK, OK, OK, OK], MODELS),
    "watcher_retried": (OK, [OK, OK, OK, OK], MODELS),
    "watcher_bad_model": (FAILED, [OK, FAILED, BLOCKED, BLOCKED], ()),
    "watcher_bad_test": (FAILED, [OK, OK, FAILED, BLOCKED], ("orders",)),
}
#: Each dbt command takes seconds, so the other DAGs run only in `make soak`.
IN_DRILLS = ("retried_group", "virtualenv", "watcher")


def make_environment(venv, cosmos, *more):
    """Create an environment with Windward, dbt and a version of Cosmos, and return the path of its Python."""
    python, uv = venv / "bin/python", Path(find_uv())
    pinned = {"UV_CONSTRAINT": str(CONSTRAINTS)}
    call(uv, "venv", "--python", sys.executable, venv)
    call(uv, "pip", "install", "--python", python, "--editable", ROOT, uv.name, **pinned)
    call(python, "-m", "windward", "install", f"astronomer-cosmos=={cosmos}", "dbt-duckdb", *more, **pinned)
    return python


def instance(python, root, folder, **environment):
    windward = WindwardInstance(root, folder=folder, command=[python, "-m", "windward"], **NO_TELEMETRY, **environment)
    windward.environment |= {
        "PATH": f"{python.parent}:{windward.environment['PATH']}",
        "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "120",
        "AIRFLOW__COSMOS__CACHE_DIR": str(root / "cosmos"),
    }
    return windward


@contextlib.contextmanager
def serving(python, root, dag_ids, **environment):
    """Write the project's manifest, start a server on the drill's DAGs, and wait until it has these."""
    for name in EXPECTED:
        connection = {"conn_type": "duckdb", "host": str(root / f"{name}.duckdb")}
        environment[f"AIRFLOW_CONN_{name.upper()}"] = json.dumps(connection)
    environment |= {"SHOP_DATA": str(root), "SHOP_DAGS": " ".join(EXPECTED), "SHOP_REQUIREMENTS": "dbt-duckdb"}
    with instance(python, root, HERE / "dags", UV_CONSTRAINT=str(CONSTRAINTS), **environment) as windward:
        project = HERE / "dags/shop"
        paths = ["--project-dir", project, "--profiles-dir", project, "--target-path", root / "target"]
        windward.run("parse", *paths, "--log-path", root, command=[python.with_name("dbt")], SHOP_DATABASE="a.duckdb")
        windward.start().wait(lambda: len(windward.files()) >= 3, "for the files to be parsed")
        windward.wait(lambda: all(map(windward.dag, (*dag_ids, "local.orders"))), f"for {windward.import_errors()}")
        yield windward


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return make_environment(tmp_path_factory.mktemp("cosmos") / "venv", "1.15.1")


@pytest.fixture(scope="module")
def windward(python, tmp_path_factory):
    with serving(python, tmp_path_factory.mktemp("shop"), EXPECTED) as windward:
        yield windward


def run_once(windward, dag_id):
    """Run the DAG unless it has run, and return the ended run."""
    if not windward.runs(dag_id):
        windward.send(TriggerDagRun(dag_id=dag_id, run_id="one"))
    return windward.wait_for_runs(dag_id)[0]


def check_results(windward, dag_id):
    state, node_states, emitted = EXPECTED[dag_id]
    run = run_once(windward, dag_id)
    tasks = {task_id.removeprefix("shop."): task.state for task_id, task in windward.tasks(dag_id).items()}

    assert (run.state, [tasks[node] for node in NODES]) == (state, node_states), windward.output
    assert [model for model in MODELS for _ in events_of(windward, dag_id, model)] == list(emitted)
    for model in emitted:
        assert [run.state for run in windward.wait_for_runs(f"{dag_id}.{model}")] == [OK]


def events_of(windward, dag_id, model):
    uris = (f"duckdb:{windward.root}/{dag_id}.duckdb/{mark.join([dag_id, 'main', model])}" for mark in "/.")
    return [event for uri in uris for event in windward.query(assets.events_of_asset, uri_key(uri))]


def compiled_sql(windward, dag_id, task_id):
    rendering = windward.query(runs.get_rendering, windward.tasks(dag_id)[task_id].key)
    return json.loads(rendering.fields["compiled_sql"].rendered)


@pytest.mark.parametrize(
    "dag_id",
    [pytest.param(name, marks=pytest.mark.drill if name in IN_DRILLS else pytest.mark.soak) for name in EXPECTED],
)
def test_a_dag_ends_as_in_airflow_and_each_built_model_starts_its_consumer(windward, dag_id):
    check_results(windward, dag_id)


@pytest.mark.drill
def test_the_tables_have_their_rows(python, windward):
    run_once(windward, "retried_group")
    query = (
        "import duckdb; print(ascii(duckdb.connect('retried_group.duckdb').sql('from totals order by 2').fetchall()))"
    )

    assert windward.run("-c", query, command=[python]).stdout.strip() == ascii([("민준", 5), ("Ada", 42)])


@pytest.mark.drill
def test_only_the_failed_model_is_retried_and_its_compiled_sql_is_shown(windward):
    run_once(windward, "retried_group")
    tries = {task_id: task.try_number for task_id, task in windward.tasks("retried_group").items()}

    assert {task_id: number for task_id, number in tries.items() if number != 1} == {"shop.orders.run": 2}
    assert 'from "retried_group"."main"."raw_orders"' in compiled_sql(windward, "retried_group", "shop.orders.run")


@pytest.mark.drill
def test_dbt_runs_from_the_virtual_environment(windward):
    run_once(windward, "virtualenv")

    assert str(windward.root / "dbt_venv/bin/dbt") in windward.log("virtualenv", "totals_run")


@pytest.mark.drill
def test_a_watcher_s_sensor_defers_and_shows_its_compiled_sql(windward):
    run_once(windward, "watcher")

    assert "Starting WatcherTrigger for model: seed.shop.raw_orders" in windward.log("watcher", "raw_orders_seed")
    assert 'from "watcher"."main"."orders"' in compiled_sql(windward, "watcher", "totals_run")


@pytest.mark.drill
def test_the_output_of_dbt_ls_is_cached_in_a_variable(windward):
    run_once(windward, "watcher")

    assert {"cosmos_cache__local", "cosmos_cache__watcher"} <= {
        row["key"] for row in windward.rows("variables", "list")
    }
    assert "Cache hit for cosmos_cache__watcher" in windward.log("watcher", PRODUCER)


@pytest.mark.drill
def test_the_manual_shows_the_example_which_loads_and_has_a_producer(python, tmp_path):
    [shown] = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/dbt.md").read_text("utf-8"))
    [file] = instance(python, tmp_path, EXAMPLE).rows("check", EXAMPLE, "--ignore", "slow-import")

    assert shown in (EXAMPLE / "shop_dags.py").read_text("utf-8")
    assert (sorted(dag["dag_id"] for dag in file["dags"]), file["findings"]) == (["shop", "shop_report"], [])


URI_BY_DIALECT = """
from cosmos.dataset import construct_dataset_uri
from windward.model.dialects import Dialect
from windward.sdk.parse_context import ParseContext, parsing
for dialect in (Dialect.TWO, Dialect.THREE):
    with parsing(ParseContext("dag.py", dialect)):
        print(construct_dataset_uri("postgres://db:5432", "shop.main.orders"))
"""


@pytest.mark.drill
def test_a_model_has_the_uri_of_its_dags_airflow_version(python, tmp_path):
    printed = instance(python, tmp_path, EXAMPLE).run("-c", f"import airflow{URI_BY_DIALECT}", command=[python]).stdout

    assert printed.split()[-2:] == ["postgres://db:5432/shop.main.orders", "postgres://db:5432/shop/main/orders"]


@pytest.mark.soak
def test_the_example_runs(python, tmp_path):
    with instance(python, tmp_path, EXAMPLE) as windward:
        windward.start().wait(lambda: windward.dag("shop"))
        windward.send(TriggerDagRun(dag_id="shop", run_id="one"))
        run = windward.wait_for_runs("shop_report")[0]

        assert run.state == OK
        assert "Ada has spent 42" in windward.log("shop_report", "report")


@pytest.mark.soak
@pytest.mark.parametrize("cosmos", ["1.7.1", "1.9.2"])
def test_a_cosmos_for_airflow_2_has_the_same_results(tmp_path, cosmos):
    python = make_environment(tmp_path / "venv", cosmos, "apache-airflow-providers-openlineage")

    with serving(python, tmp_path, ["local"]) as windward:
        check_results(windward, "local")

        assert 'from "local"."main"."raw_orders"' in compiled_sql(windward, "local", "orders.run")
