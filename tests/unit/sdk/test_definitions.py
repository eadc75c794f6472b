import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from windward import (
    DAG,
    Asset,
    BaseOperator,
    BashOperator,
    EmptyOperator as Empty,
    Label,
    Param,
    PythonOperator,
    TaskGroup,
    chain,
    task,
    task_group,
)
from windward.model.dialects import Dialect, DialectSign
from windward.operators.standard.sensors import FileDeleteTrigger
from windward.sdk.assets import AssetWatcher
from windward.sdk.configuration import conf
from windward.sdk.parse_context import InvalidDagError
from windward.sdk.serialization import serialize_dag

from support.instance import ROOT

START = datetime(2024, 1, 1)


def edges(dag):
    return {f"{each.task_id}>{after}" for each in dag.tasks for after in each.downstream_task_ids}


def test_a_task_without_a_dag_joins_the_one_that_it_is_wired_to(both_dialects):
    dag = DAG("d", schedule=None)

    Empty(task_id="a", dag=dag) >> Empty(task_id="b")

    assert edges(dag) == {"a>b"}


def test_labels_name_edges_in_either_direction_and_in_a_chain(both_dialects):
    with DAG("d", schedule=None) as dag:
        a, b, c, d = (Empty(task_id=name) for name in "abcd")
        b << Label("back") << a
        chain(b, [Label("left"), Label("right")], [c, d])

    assert dag.edge_labels == {("a", "b"): "back", ("b", "c"): "left", ("b", "d"): "right"}
    assert edges(dag) == {"a>b", "b>c", "b>d"}


def test_default_args_reach_every_constructor_and_the_nearest_wins(both_dialects):
    class Mixin:
        def __init__(self, *, colour, **kwargs):
            self.colour = colour
            super().__init__(**kwargs)

    class Painted(Mixin, BaseOperator):
        pass

    defaults = {"colour": "red", "retries": 1, "pool": "dag", "unheard_of": 1}
    with DAG("d", schedule=None, default_args=defaults), TaskGroup("g", default_args={"retries": 2, "pool": "group"}):
        made = Painted(task_id="a", pool="task")

    assert (made.task_id, made.colour, made.retries, made.pool) == ("g.a", "red", 2, "task")


def test_a_result_assigned_to_a_field_later_still_makes_an_edge(both_dialects):
    with DAG("d", schedule=None) as dag:
        BashOperator(task_id="b", bash_command="").env = {"X": Empty(task_id="a").output}

    assert [(each.task_id, each.upstream) for each in serialize_dag(dag).graph.tasks] == [("a", ()), ("b", ("a",))]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Empty(task_id="a", retires=1), "no argument 'retires'. Did you mean 'retries'"),
        (lambda: Empty(task_id="a", trigger_rule="all_sucess"), "Did you mean 'all_success'"),
        (lambda: Empty("a"), "only named arguments"),
        (lambda: Empty(task_id="a b"), "may contain only letters"),
        (lambda: Empty(task_id="a" * 251), "the limit is 250"),
        (lambda: Empty(task_id="a", pool_slots=0), "Use 1 or more"),
        (lambda: Empty(task_id="a", retry_delay="5m"), "Use a timedelta"),
        (lambda: [Empty(task_id="a") for _ in range(2)], "'a' is already used on line"),
        (lambda: BashOperator(task_id="a", bash_comand="x"), "needs bash_command. Is 'bash_comand' a typo"),
        (lambda: PythonOperator(task_id="a", python_callable=None), "without parentheses"),
        (lambda: Empty(task_id="a") >> task(print), "call it first"),
        (lambda: task(lambda x: x, task_id="a")(), "missing a required argument: 'x'"),
        (lambda: list(task(print)()), "cannot loop over it"),
        (lambda: Empty(task_id="a") >> Empty(task_id="b", dag=DAG("other")), "cannot join"),
        (lambda: chain([Empty(task_id="a")], []), "cannot pair a list of 1 with a list of 0"),
        (lambda: DAG("x", schedul="@daily"), "Did you mean 'schedule'"),
        (lambda: DAG("x", retries=1), "move it into default_args"),
        (lambda: DAG("x", schedule=["s3://a"]), "If it is a URI, write"),
    ],
)
def test_a_definition_error_is_named_with_its_fix(both_dialects, build, message):
    with DAG("d", schedule=None), pytest.raises(Exception, match=message):
        build()


def test_a_cycle_is_spelled_out_at_the_line_that_closes_it(both_dialects):
    with DAG("d", schedule=None) as dag:
        a, b, c = (Empty(task_id=name) for name in "abc")
        a >> b >> c
        c >> a

    with pytest.raises(InvalidDagError, match="a >> b >> c >> a") as error:
        serialize_dag(dag)

    assert Path(__file__).read_text().splitlines()[error.value.place.line - 1].strip() == "c >> a"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "61 * * * *"}, "minute"),
        ({"schedule": "@continuous"}, "max_active_runs=1"),
        ({"schedule": "@daily", "params": {"n": Param(type="integer")}}, "give it a valid default"),
        ({"schedule": None, "default_args": {"run_as_user": "somebody-else"}}, "run_as_user is not supported"),
    ],
)
def test_errors_in_a_whole_dag_are_found_when_it_is_serialized(both_dialects, options, message):
    with DAG("d", start_date=START, **options) as dag:
        Empty(task_id="a")

    with pytest.raises(InvalidDagError, match=message):
        serialize_dag(dag)


def test_an_argument_without_effect_is_reported(both_dialects):
    with DAG("d", schedule=None) as dag:
        Empty(task_id="a", resources={"cpus": 2})

    assert "resources has no effect" in serialize_dag(dag).spec.warnings[0]


def test_the_queue_of_a_trigger_is_reported(airflow3):
    trigger = FileDeleteTrigger(filepath="/data/ready", queue="files")
    dag = DAG("d", schedule=Asset("ready", watchers=[AssetWatcher("files", trigger)]))

    [warning] = serialize_dag(dag).spec.warnings
    assert "the queue of the trigger of watcher 'files' has no effect" in warning


def test_omitted_arguments_follow_the_dialect_that_is_chosen_later(airflow2):
    dag = DAG("d", start_date=START)
    as_two = dag.schedule, dag.catchup

    dag.dialect = Dialect.THREE

    assert (as_two, (dag.schedule, dag.catchup)) == ((timedelta(days=1), True), (None, False))


def test_a_removed_argument_decides_the_dialect_or_conflicts_with_it(airflow3):
    DAG("d", **{"schedule_interval": None})  # noqa: PIE804
    assert airflow3.dialect is Dialect.TWO

    airflow3.dialect_sign = DialectSign(Dialect.THREE, "airflow.sdk", "/a.py", 1)
    with pytest.raises(TypeError, match="Write schedule="):
        DAG("d", schedule_interval=None)


def test_a_missing_start_date_is_rejected_wherever_airflow_rejects_it(airflow2):
    lines = (ROOT / "tests/conformance/vectors/schedules.jsonl").read_text().splitlines()
    rows = [row for row in map(json.loads, lines) if not row.get("start") and not isinstance(row["schedule"], dict)]
    assert any("rejected" in row for row in rows)

    for row, dialect in [(each, dialect) for each in rows for dialect in each["dialects"]]:
        dag = DAG(
            "d", max_active_runs=1, **{name: row[name] for name in ("schedule", "catchup") if row[name] != "omitted"}
        )
        dag.dialect = Dialect(dialect)
        if "rejected" in row:
            with pytest.raises(InvalidDagError, match="no start_date"):
                serialize_dag(dag)
        else:
            assert serialize_dag(dag).spec.timing.start is None


def test_a_start_date_in_default_args_sets_the_time_zone(both_dialects):
    from zoneinfo import ZoneInfo

    with DAG("d", schedule="@daily", default_args={"start_date": START.replace(tzinfo=ZoneInfo("Asia/Seoul"))}) as dag:
        Empty(task_id="a")

    timing = serialize_dag(dag).spec.timing
    assert (timing.schedule.zone, timing.start) == ("Asia/Seoul", datetime(2023, 12, 31, 15, tzinfo=UTC))


@pytest.mark.parametrize(
    ("given", "uri"),
    [
        ("S3://Bucket/Key/", "s3://Bucket/Key"),
        ("db://host/t?b=2&a=1#x", "db://host/t?a=1&b=2"),
        ("postgres://me:hunter2@host/t", "postgres://host:5432/t"),
        ("/data/plain/", "/data/plain/"),
    ],
)
def test_asset_uris_get_one_spelling_and_keep_no_password(given, uri):
    assert Asset(given).uri == uri
    assert "hunter2" not in repr(Asset(given).spec)


def test_a_task_group_knows_the_tasks_that_were_joined_to_it_as_a_whole(airflow3):
    with DAG("joined"):
        first, last = Empty(task_id="first"), Empty(task_id="last")
        with TaskGroup("g") as g:
            Empty(task_id="x") >> Empty(task_id="y")
        with TaskGroup("h") as h:
            first >> Empty(task_id="x")
        first >> g >> h >> last

    assert (g.upstream_task_ids, g.downstream_task_ids) == ({"first"}, set())
    assert (h.upstream_task_ids, h.downstream_task_ids) == ({"g.y"}, {"last"})


def test_a_task_group_reports_an_option_that_it_does_not_have(airflow3):
    with pytest.raises(TypeError, match=r"'<lambda>' has no argument 'tool_tip'\. Did you mean 'tooltip'"):
        task_group(tool_tip="x")(lambda: None)
    with DAG("d"), pytest.raises(TypeError, match=r"no argument 'retries'.*default_args"):
        task_group(lambda: None).override(retries=1)()


def test_the_image_of_kubernetes_workers_reads_as_empty_text_until_it_is_set():
    assert conf.get("kubernetes_executor", "worker_container_repository") == ""
    assert conf.get("kubernetes_executor", "worker_container_tag", fallback="latest") == "latest"
