import pytest

from support.instance import WindwardInstance
from support.web_client import WebClient, create_user

DAGS = """
orders = Asset("orders", "s3://shop/orders")
refunds = Asset("s3://shop/refunds")

with DAG("etl", tags=["daily", "판매"], params={"fail": Param(False, type="boolean")}):
    @task(multiple_outputs=True)
    def extract():
        print("extracting")
        return {"rows": 3, "when": datetime(2024, 5, 6)}

    @task
    def clean(rows, params, ti):
        if params["fail"] and ti.try_number == 1:
            raise KeyError("total")

    @task(outlets=[orders])
    def load(n):
        return n * 2

    clean(extract()["rows"]) >> load.expand(n=[1, 2])

with DAG("report", schedule=orders & refunds):
    EmptyOperator(task_id="send")

with DAG("daily", schedule="@daily", start_date=datetime(2024, 1, 1), end_date=datetime(2024, 1, 1), catchup=False):
    EmptyOperator(task_id="first") >> EmptyOperator(task_id="second")

with DAG("stuck"):
    BashOperator(task_id="query", bash_command="true", pool="warehose") >> EmptyOperator(task_id="after")
"""


@pytest.fixture(scope="module")
def windward(tmp_path_factory, request):
    """A running server for a whole module, with `DAGS` and the module's `FILES` and `SETTINGS`."""
    with WindwardInstance(tmp_path_factory.mktemp("web"), **getattr(request.module, "SETTINGS", {})) as instance:
        files = {"pipelines.py": DAGS, **getattr(request.module, "FILES", {})}
        for name, body in files.items():
            instance.write_dag(name, body)
        instance.start()
        instance.wait(lambda: len(instance.files()) >= len(files), "for the files to load")
        yield instance


@pytest.fixture(scope="module")
def admin(windward):
    """A `WebClient` with the Admin role."""
    return WebClient(windward, create_user(windward, "root", "Admin"))


@pytest.fixture(scope="module")
def finish(windward, admin):
    """A function that triggers a DAG, waits for the run to end, and returns the run's path in the API."""

    def run(dag_id, run_id, **conf):
        admin.post(f"dags/{dag_id}/dagRuns", {"dag_run_id": run_id, "conf": conf})
        windward.wait(lambda: admin.get(f"dags/{dag_id}/dagRuns/{run_id}")["end_date"])
        return f"dags/{dag_id}/dagRuns/{run_id}"

    return run
