"""`windward check` on one folder of mistakes and of what only looks like one. A `# kind` names what a line earns."""

import re
import textwrap

import pytest

from support.html_pages import page_text
from support.instance import WindwardInstance
from support.web_client import WebClient, create_user

HEAD = """
import os, random, time
from datetime import datetime, timedelta
from airflow.sdk import DAG, Asset, AssetAlias, BaseHook, BaseOperator, Variable, dag, literal, task
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.python import BranchPythonOperator, PythonOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
START = datetime(2024, 1, 1)
"""

FILES = {
    "uncalled": """
        @dag(schedule=None)
        def forgotten():  # never-called
            @task
            def inner(): ...
            inner()

        with DAG("uncalled"):
            @task
            def lost(): ...  # never-called
            @task.bash
            def bare(): ...  # never-called
            bare
            @task
            def meant(): ...  # windward: ignore
            @task
            def mapped(x): ...
            @task
            def sometimes(): ...
            mapped.expand(x=[1])
            if os.environ.get("NEVER"):
                sometimes()

        @dag(schedule=None)
        def scoped():
            @task
            def mapped(): ...  # never-called
            @task
            def passed(): ...  # never-called
            @task
            def prepared(x): ...  # never-called
            @task
            def nested(): ...  # never-called
            @task
            def borrowed(): ...
            @task
            def takes(mapped):
                return mapped, nested(), borrowed.function()
            takes(passed)
            prepared.partial(x=1)
        scoped()
    """,
    "templates": """
        class Report(BaseOperator):
            template_fields = ("query",)
            template_ext = (".sql",)
            def __init__(self, query="", title="", **kwargs):
                super().__init__(**kwargs)
                self.query, self.title = query, title

        class Handy(Report):
            def execute(self, context):
                return self.render_template(self.title, context)

        with DAG("templates", schedule="@daily", start_date=START, params={"n": 1}, user_defined_macros={"own": 1}):
            Report(
                task_id="a",
                query="{{ ds }} {{ own }} {{ params.n }} {{ var.value.get('x', 1) }}",
                title="for {{ ds }}",  # not-templated
            )
            Report(task_id="other_tools", title="{{ .Values.x }} {{ ref('t') }} {{ var('v') }}")
            Handy(task_id="handy", title="{{ ds }}")
            Report.partial(task_id="mapped", title="{{ run_id }}").expand(query=["a"])  # not-templated
            Report(task_id="typo", query="{{ logical_dat }}")  # bad-template
            Report(task_id="old", query="{{ execution_date }}")  # bad-template
            Report(task_id="param", query="{{ params.m }}")  # bad-template
            Report(task_id="syntax", query="{{ ds ")  # bad-template
            Report(task_id="file", query=["query.sql", "named.sql"])
            BashOperator(task_id="script", bash_command="/opt/run.sh")  # bad-template
            Report(task_id="guarded", query="{{ a | default(1) }} {% if b is defined %}{{ b }}{% endif %}")
            Report(task_id="scoped", query="{% for c in [1] %}{{ c }}{% endfor %} {% raw %}{{ d }}{% endraw %}")
            Report(task_id="literal", query=literal("{{ e }}"))
            Report(task_id="macro", query="{{ macros.ds_ad(ds, 1) }}")  # bad-template
            Report(task_id="plugin", query="{{ macros.own.f() }} {{ macros.timedelta(1) }} {{ macros.uuid.uuid4() }}")
            Report(task_id="variable", query="{{ var.bucket }}")  # bad-template
            Report(task_id="halved", query=f"{START} {{ ds }}")  # not-templated
            Report(task_id="braces", query="{ ds; } ${ ds } {'ds': 1} { task => 1 }")
            Report(task_id="bracketed", title="{{ (logical_date - macros.timedelta(1)).year }}")  # not-templated

            @task
            def in_code():
                "Like {{ ds }}."
                return "/data/{{ ds }}"  # not-templated
            @task
            def by_hand(task=None, **context):
                return task.render_template("{{ ds }}", context)
            @task.bash
            def command():
                return "echo {{ ds }}"
            in_code(), by_hand(), command()
            for n in range(100):
                Report(task_id=f"loop{n}", query=f"{n} {{{{ nope }}}}")  # bad-template
    """,
    "dates": """
        YESTERDAY = datetime.now() - timedelta(days=1)
        arguments = {
            "start_date": YESTERDAY,  # moving-start-date
        }
        DAG("by_defaults", schedule="@daily", default_args=arguments).__enter__().__exit__()
        with DAG("by_hand", start_date=datetime.now()): ...  # moving-start-date
        with DAG("harmless", start_date=YESTERDAY): ...
        with DAG("fixed", schedule="@daily", start_date=START):
            PythonOperator(task_id="a", python_callable=print, op_kwargs={"start_date": datetime.now().year})

        @dag(schedule="@daily", start_date=datetime.today())  # moving-start-date
        def decorated(): ...
        decorated()
    """,
    "far_dates": """
        def defaults():
            return {"start_date": datetime.now()}  # moving-start-date
        def lately():
            return datetime.now() - timedelta(days=2)
        def make(name, start):
            with DAG(name, schedule="@daily", start_date=start): ...  # moving-start-date

        with DAG("from_a_function", schedule="@daily", default_args={**defaults(), "retries": 1}): ...
        with DAG("overridden", schedule="@daily", default_args=defaults() | {"start_date": START}): ...
        with DAG("called", schedule="@daily", start_date=lately()): ...  # moving-start-date
        make("made", lately())
        arguments = {}
        arguments["start_date"] = datetime.fromtimestamp(time.time())  # moving-start-date
        with DAG("set_later", schedule="@daily", default_args=arguments): ...
        with DAG("of_a_task", schedule="@daily", start_date=START):
            EmptyOperator(task_id="a", start_date=datetime.now())  # moving-start-date
        config = {"start": START, "loaded": datetime.now()}
        with DAG("configured", schedule="@daily", start_date=config["start"]): ...
        with DAG("zoned", schedule="@daily", start_date=START.replace(tzinfo=datetime.now().tzinfo)): ...
    """,
    "branches": """
        def arms(*names):
            return [EmptyOperator(task_id=name) for name in names]

        def one():
            return "a" if random.random() < 0.5 else "b"

        def some():
            return ["a", "b"] if random.random() < 0.5 else "b"

        with DAG("joined"):
            join = EmptyOperator(task_id="join")  # skipped-join
            BranchPythonOperator(task_id="pick", python_callable=one) >> arms("a", "b") >> join >> arms("after")
        with DAG("mended"):
            join = EmptyOperator(task_id="join", trigger_rule="none_failed_min_one_success")
            BranchPythonOperator(task_id="pick", python_callable=one) >> arms("a", "b") >> join
        with DAG("both_at_times"):
            BranchPythonOperator(task_id="pick", python_callable=some) >> arms("a", "b") >> arms("join")[0]
        A = "a"
        def named():
            choice = A
            if random.random() < 0.5:
                choice = {0: "b"}[0]
            return choice

        def grown():
            choice = ["a"]
            choice.append("b")
            return choice

        with DAG("by_names"):
            join = EmptyOperator(task_id="join")  # skipped-join
            BranchPythonOperator(task_id="pick", python_callable=named) >> arms("a", "b") >> join
        with DAG("by_a_lambda"):
            join = EmptyOperator(task_id="join")  # skipped-join
            BranchPythonOperator(task_id="pick", python_callable=lambda: A) >> arms("a", "b") >> join
        with DAG("by_a_list"):
            BranchPythonOperator(task_id="pick", python_callable=grown) >> arms("a", "b") >> arms("join")[0]
        with DAG("no_telling"):
            BranchPythonOperator(task_id="pick", python_callable=list) >> arms("a", "b") >> arms("join")[0]
    """,
    "set_up": """
        from airflow.providers.sqlite.hooks.sqlite import SqliteHook
        KEY = "constant"

        def helper(KEY="own"):
            return SqliteHook("positional"), Variable.get(KEY)  # missing-connection

        class Own(BaseOperator):
            def execute(self, context):
                return Variable.get(KEY), helper()  # missing-variable

        with DAG("set_up"):
            Own(task_id="own")
            BashOperator(task_id="d", bash_command="{{ 1 ~ var.value.get('no-default') }}")  # missing-variable
            BashOperator(task_id="e", bash_command="{% for conn in [] %}{{ 1 ~ conn.host }}{% endfor %}")
            BashOperator(task_id="a", bash_command="true", pool="heavy")  # missing-pool
            BashOperator(task_id="b", bash_command="{{ conn.warehouse.host }}")  # missing-connection
            BashOperator(task_id="c", bash_command="{{ var.value.given }} {{ var.value.stored }}", pool="light")

            @task
            def reads():
                Variable.get("bucket")  # missing-variable
                BaseHook.get_connection("crm")  # missing-connection
                Variable.get("optional", None), Variable.get("kept"), Variable.set("kept", 1)
                try:
                    Variable.get("tried")
                except Exception:
                    import absent_but_guarded
                import absent_in_a_task  # missing-import
                from airflow.executors.executor_constants import KUBERNETES_EXECUTOR
                from airflow.executors.executor_loader import ExecutorLoader  # missing-import

            @task.virtualenv(requirements=["absent_here"])
            def apart():
                import absent_here

            reads(), apart()
    """,
    "sensors": """
        with DAG("nightly", schedule="0 2 * * *", start_date=START):
            EmptyOperator(task_id="load")
        with DAG("monthly", schedule="0 6 1 * *", start_date=START): ...
        with DAG("waits", schedule="0 6 * * *", start_date=START):
            ExternalTaskSensor(task_id="a", external_dag_id="nightly")  # sensor-never-met
            ExternalTaskSensor(task_id="b", external_dag_id="nightly", execution_delta=timedelta(hours=4))
            ExternalTaskSensor(task_id="c", external_dag_id="nightly", execution_date_fn=lambda date: date)
            ExternalTaskSensor(task_id="d", external_dag_id="monthly")
            ExternalTaskSensor(task_id="e", external_dag_id="nigthly")  # unknown-dag
            ExternalTaskSensor(  # sensor-never-met
                task_id="f", external_dag_id="nightly", external_task_id="lode", execution_delta=timedelta(hours=4)
            )
    """,
    "datasets": """
        with DAG("producer"):
            EmptyOperator(task_id="a", outlets=[Asset("s3://lake/orders")])
        with DAG("fed", schedule=[Asset("s3://lake/orders")]): ...
        with DAG("starved", schedule=[Asset("s3://lake/order")]): ...  # no-producer
    """,
    "scopes": """
        def step(name):
            return EmptyOperator(task_id=name)

        with DAG("scopes"), step("up").as_setup() >> step("down").as_teardown():
            with step("prepare").as_setup():
                step("inside")
            EmptyOperator(task_id="after")  # outside-scope
    """,
    "slow": """
        quick = 1
        time.sleep(1.5)  # slow-import
        with DAG("slow"): ...
    """,
    "lacking": """
        from airflow.providers.amazon.aws.hooks.s3 import S3Hook  # does-not-load
        from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator  # missing-import
        from airflow.providers.postgres.hooks.postgres import PostgresHook
        from google.cloud import bigquery  # missing-import
        import json, sklearn.linear_model  # missing-import
        import helper
    """,
}
OLD = """
from airflow import DAG
from airflow.contrib.operators.ssh_operator import SSHOperator  # does-not-load
from airflow.hooks.S3_hook import S3Hook  # missing-import
"""


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    with WindwardInstance(tmp_path_factory.mktemp("check"), AIRFLOW_VAR_GIVEN="1") as windward:
        for name, body in FILES.items():
            windward.write(f"{name}.py", HEAD + textwrap.dedent(body))
        windward.write("old.py", OLD)
        windward.write("helper.py", "import bs4  # missing-import\n")
        windward.write("query.sql", "SELECT '{{ ds }}',\n  '{{ day }}'  # bad-template\n")
        windward.write("named.sql", "SELECT\n  '{{ var.json['in_a_file'] }}'  # missing-variable\n")
        windward.run("variables", "set", "stored", "1")
        windward.run("pools", "set", "light", "1")
        yield windward


@pytest.fixture(scope="module")
def report(windward):
    return {row["file"].rpartition("/")[2]: row for row in windward.rows("check", "dags", status=1)}


def messages(report, name):
    return "\n".join(each["message"] for each in report[f"{name}.py"]["findings"])


def test_each_mistake_is_found_at_its_line_and_nothing_else_is(windward, report):
    marked = [
        (str(path), number, found[1])
        for path in windward.folder.glob("*.*")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if (found := re.search(r"  # ([a-z-]+)$", line))
    ]

    found = [(each["file"], each["line"], each["kind"]) for row in report.values() for each in row["findings"]]

    assert sorted(found) == sorted(marked)


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("lacking", "`windward providers add amazon`"),
        ("lacking", "`windward providers add cncf-kubernetes`"),
        ("lacking", "`pip install google-cloud-bigquery`"),
        ("lacking", "`pip install scikit-learn`"),
        ("lacking", "`pip install beautifulsoup4`"),
        ("old", "`windward providers add ssh`"),
        ("old", "`windward providers add amazon`"),
        ("templates", "Did you mean 'logical_date'?"),
        ("templates", "execution_date, which only Airflow 2 has. Use logical_date."),
        ("sensors", "execution_delta=timedelta(hours=4) would fit"),
        ("scopes", "but teardown 'down' does not wait for it"),
        ("datasets", "Did you mean 's3://lake/orders'?"),
        ("set_up", "`windward pools set heavy SLOTS`"),
    ],
)
def test_a_finding_names_its_fix(report, name, fix):
    assert fix in messages(report, name)


def test_a_file_shows_whether_it_loads_and_each_dag_its_dialect_and_next_runs(report):
    [nightly] = [each for each in report["sensors.py"]["dags"] if each["dag_id"] == "nightly"]

    assert (report["sensors.py"]["loads"], report["old.py"]["loads"]) == (True, False)
    assert (nightly["dialect"], nightly["dialect_reason"]) == (3, "airflow.sdk (sensors.py:3)")
    assert [each["logical_date"][10:] for each in nightly["next_runs"]] == ["T02:00:00+00:00"] * 3


def test_only_errors_fail_it_unless_it_is_strict_and_it_needs_no_home(windward):
    elsewhere = {"WINDWARD_HOME": str(windward.root / "nowhere"), "WINDWARD__DATABASE__SQL_ALCHEMY_CONN": ""}

    said = windward.run("check", "dags/dates.py", **elsewhere).stdout
    windward.run("check", "dags/dates.py", "--strict", status=1)
    windward.run("check", "dags/dates.py", "--strict", "--ignore", "moving-start-date")

    assert "dags/dates.py:12: warning: start_date comes from now()" in said
    assert said.endswith("1 file, 5 DAGs, 0 errors, 3 warnings.\n")
    assert not (windward.root / "nowhere").exists()


def test_checking_one_file_reports_no_missing_producer(windward):
    assert windward.rows("check", "dags/datasets.py")[0]["findings"] == []


@pytest.mark.parametrize(("emits", "mistakes"), [(True, []), (False, ["no-producer"])])
def test_a_dbt_task_that_emits_its_assets_as_it_runs_may_be_the_producer(windward, tmp_path, emits, mistakes):
    (tmp_path / "models.py").write_text(
        f"{HEAD}with DAG('models'): EmptyOperator(task_id='run').emit_datasets = {emits}\n"
        "with DAG('report', schedule=[Asset('duckdb://shop/main/orders')]): ...\n"
    )

    [file] = windward.rows("check", tmp_path)

    assert [finding["kind"] for finding in file["findings"]] == mistakes


def test_a_folder_without_dags_is_an_error(windward, tmp_path):
    assert "There are no DAGs in" in windward.error_of("check", tmp_path)


def test_the_code_view_shows_the_same_findings(windward, report):
    windward.environment["WINDWARD__CORE__DAGS_ARE_PAUSED_AT_CREATION"] = "True"
    windward.start()
    admin = WebClient(windward, create_user(windward, "root", "Admin"))
    shown = {"uncalled": "uncalled", "templates": "templates", "sensors": "waits", "datasets": "starved"}
    windward.wait(lambda: all(map(windward.dag, [*shown.values(), "set_up"])) and windward.import_errors())

    for name, dag_id in (shown | {"set_up": "set_up"}).items():
        page = page_text(admin.send("GET", f"/dags/{dag_id}/code"))

        assert [each for each in messages(report, name).splitlines() if each not in page] == []
        assert "meant is never called" not in page
