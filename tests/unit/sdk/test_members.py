"""The public members of DAGs, tasks, groups and runs. The expected values are those of Airflow 2.11.2 and 3.4.1."""

import asyncio
import os
import warnings
from datetime import UTC, datetime, timedelta

import pytest
from airflow.exceptions import TaskNotFound
from airflow.models import BaseOperator, DagBag, TaskInstance
from airflow.operators.python import PythonVirtualenvOperator
from airflow.sensors.time_delta import TimeDeltaSensor
from airflow.triggers.temporal import TimeDeltaTrigger

from windward import (
    DAG,
    BashOperator,
    BranchPythonOperator,
    Connection,
    EmptyOperator,
    ExternalTaskSensor,
    Label,
    PythonOperator,
    TaskGroup,
    TriggerDagRunOperator,
    Variable,
    task,
)
from windward.protocol import values
from windward.testing import Kit

DATE = datetime(2024, 3, 1, tzinfo=UTC)


def january(day, hour=0):
    return datetime(2024, 1, day, hour, tzinfo=UTC)


def test_a_dag_is_indexed_by_the_id_of_a_task_or_a_group(both_dialects):
    with DAG("d", schedule=None) as dag, TaskGroup("group") as group:
        load = EmptyOperator(task_id="load")

    assert (dag["group"], dag["group.load"]) == (group, load)
    assert "group.load" in dag
    assert "load" not in dag
    for kind in (KeyError, TaskNotFound):
        with pytest.raises(kind, match=r"no task or task group 'group\.lod'. Did you mean 'group\.load'"):
            dag["group.lod"]


def test_tags_are_a_list_in_airflow_2(airflow2):
    dag = DAG("d", schedule=None, tags=["b", "a"])
    dag.tags.append("c")
    dag.tags.add("a")
    dag.tags |= {"d"}

    assert dag.tags == ["b", "a", "c", "d"]


def test_tags_are_a_set_in_airflow_3(airflow3):
    dag = DAG("d", tags=["b", "a"])
    dag.tags.add("c")
    dag.tags.append("a")
    dag.tags += ["d"]

    assert dag.tags == {"a", "b", "c", "d"}


def test_callbacks_stay_as_given_in_airflow_2(airflow2):
    load = EmptyOperator(task_id="load", on_failure_callback=print)

    assert (load.on_failure_callback, load.on_retry_callback) == (print, None)


def test_callbacks_are_lists_of_each_tasks_own_in_airflow_3(airflow3):
    calls = []
    with DAG("d", default_args={"on_success_callback": [lambda context: calls.append("shared")]}) as dag:
        first, second = EmptyOperator(task_id="first"), EmptyOperator(task_id="second")
        first >> second
    first.on_success_callback.append(lambda context: calls.append("added"))
    second.on_execute_callback.append(lambda context: calls.append("execute"))
    dag.test(DATE)

    assert calls == ["shared", "added", "execute", "shared"]
    assert (first.on_failure_callback, first.has_on_failure_callback) == ([], False)


def test_a_dag_lists_the_dates_of_its_schedule(airflow2):
    dag = DAG("d", schedule="0 6 * * *", start_date=january(1))
    unaligned = dag.iter_dagrun_infos_between(january(3), january(4, 7), align=False)

    assert dag.get_run_dates(january(3), january(5, 6)) == [january(3, 6), january(4, 6), january(5, 6)]
    assert dag.date_range(january(3), num=2) == [january(3), january(3, 6)]
    assert dag.date_range(january(3), end_date=january(5)) == [january(3), january(3, 6), january(4, 6)]
    assert [run.data_interval.end for run in unaligned] == [january(3, 6), january(4, 6), january(5, 6)]
    assert dag.infer_automated_data_interval(january(3, 6)) == (january(3, 6), january(4, 6))
    assert dag.next_dagrun_after_date(january(3, 6)) == january(5, 6)
    assert [dag.normalize_schedule(january(3, hour)) for hour in (0, 6)] == [january(3, 6)] * 2
    assert dag.is_fixed_time_schedule()
    assert not DAG("hourly", schedule="@hourly", start_date=january(1)).is_fixed_time_schedule()


def test_a_dag_describes_its_edges(both_dialects):
    with DAG("d", schedule=None) as dag:
        a, b, c = (EmptyOperator(task_id=name) for name in "abc")
        a >> Label("go") >> b >> c
    dag.set_edge_info("b", "c", {"label": "on"})

    assert dag.edge_info == {"a": {"b": {"label": "go"}}, "b": {"c": {"label": "on"}}}
    assert dag.get_tree_view().splitlines() == [f"{a!r}", f"    {b!r}", f"        {c!r}"]


def test_a_task_reads_and_marks_the_runs_of_its_dag(airflow2):
    seen = {}

    @task
    def look(dag, run_id):
        seen["paused"], seen["active"] = dag.is_paused, dag.get_is_active()
        seen["runs"], seen["latest"] = dag.get_num_active_runs(), dag.latest_execution_date
        seen["running"] = dag.get_num_task_instances("d", states=["running"])
        changed = dag.set_task_instance_state(task_id="later", run_id=run_id, state="skipped")
        seen["changed"] = [(ti.task_id, ti.state) for ti in changed]

    with DAG("d", schedule=None) as dag:
        look() >> BashOperator(task_id="later", bash_command="exit 1")

    assert dag.test(DATE).state == "success"
    expected = {"paused": False, "active": True, "runs": 1, "latest": DATE, "running": 1}
    assert seen == expected | {"changed": [("later", "skipped")]}


def test_templates_have_yaml_and_a_sensors_delta_can_be_one(airflow3):
    seen = []
    with DAG("d", params={"minutes": 30}) as dag:
        task(lambda text: seen.append(text), task_id="dump")("{{ macros.yaml.safe_dump(params) }}")
        TimeDeltaSensor(task_id="wait", delta="{{ params.minutes }}")

    assert dag.test(DATE).state == "success"
    assert seen == ["minutes: 30\n"]
    assert TimeDeltaSensor(task_id="a", delta="30").moment({"data_interval_end": DATE}) == DATE + timedelta(minutes=30)
    with pytest.raises(ValueError, match="delta is 'PT1H'"):
        TimeDeltaSensor(task_id="a", delta="PT1H").poke({"data_interval_end": DATE})


def test_subclasses_of_python_operators_take_part_in_the_call(airflow2):
    seen = []

    class ChoosesArguments(PythonOperator):
        def determine_kwargs(self, context):
            return {**super().determine_kwargs(context), "size": 2}

    class CallsItself(PythonOperator):
        def execute_callable(self):
            return self.python_callable(**self.op_kwargs, size=3)

    class ChoosesBranch(BranchPythonOperator):
        def choose_branch(self, context):
            return [super().choose_branch(context), "b"]

    def work(ds, size):
        seen.append((ds, size))

    with DAG("d", schedule=None) as dag:
        branches = [ChoosesArguments(task_id="a", python_callable=work), CallsItself(task_id="b", python_callable=work)]
        ChoosesBranch(task_id="choose", python_callable=lambda: "a") >> branches
    dag.test(DATE)

    assert sorted(seen) == [("2024-03-01", 2), ("2024-03-01", 3)]


def test_a_subclass_of_a_virtualenv_operator_keeps_the_context_out_of_its_arguments(airflow2):
    class Wrapper(PythonVirtualenvOperator):
        def execute_callable(self):
            return dict(self.op_kwargs)

    def work(**context):
        pass

    assert Wrapper(task_id="a", python_callable=work, op_kwargs={"size": 1}).execute({"ti": object()}) == {"size": 1}


def run_sensor(sensor_class, **arguments):
    """Run a sensor on a finished run of another DAG, in which `good` succeeded and `bad` failed."""
    with DAG("other", schedule=None), TaskGroup("group", prefix_group_id=False) as group:
        EmptyOperator(task_id="good")
        BashOperator(task_id="bad", bash_command="exit 1")
    with DAG("d", schedule=None) as dag:
        trigger = TriggerDagRunOperator(
            task_id="trigger", trigger_dag_id="other", logical_date=DATE, wait_for_completion=True
        )
        trigger >> sensor_class(
            task_id="wait", external_dag_id="other", trigger_rule="all_done", **{"timeout": 0, **arguments}
        )
    with Kit() as kit:
        kit.load(group.dag)
        return kit.run(dag, logical_date=DATE)["wait"]


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ({}, 0),
        ({"external_task_id": "good"}, 1),
        ({"external_task_ids": ["good", "bad"]}, 0.5),
        ({"external_task_group_id": "group"}, 0.5),
    ],
)
def test_an_external_task_sensor_decides_by_the_count_of_its_subclass(airflow2, arguments, count):
    counts = []

    class Lenient(ExternalTaskSensor):
        def get_count(self, dttm_filter, session, states):
            counts.append(super().get_count(dttm_filter, session, states))
            return len(dttm_filter)

    assert run_sensor(Lenient, **arguments).state == "success"
    assert counts == [count]


def test_an_external_task_sensor_calls_what_its_subclass_overrides(both_dialects):
    calls = []

    class Custom(ExternalTaskSensor):
        def poke(self, context, session=None):
            return super().poke(context, session)

        def _handle_execution_date_fn(self, context):
            return super()._handle_execution_date_fn(context) + timedelta(days=1)

        def _check_for_existence(self, session):
            calls.append("exists")
            super()._check_for_existence(session)

        def get_external_task_group_task_ids(self, session, dttm_filter):
            found = super().get_external_task_group_task_ids(session, dttm_filter)
            calls.append(sorted(found))
            return [key for key in found if key[0] != "bad"]

    def day_before(date):
        return date - timedelta(days=1)

    result = run_sensor(Custom, external_task_group_id="group", execution_date_fn=day_before, check_existence=True)

    assert result.state == "success"
    assert calls == ["exists", [("bad", -1), ("good", -1)]]


def test_a_deferrable_external_task_sensor_resumes_in_the_method_of_its_subclass(both_dialects):
    events = []

    class Custom(ExternalTaskSensor):
        def execute_complete(self, context, event=None):
            events.append(event)
            super().execute_complete(context, event)

    result = run_sensor(Custom, external_task_id="bad", failed_states=["failed"], deferrable=True, timeout=60)

    assert events == [{"status": "failed"}]
    assert "bad is in one of failed_states" in str(result.error)


def test_variables_can_be_used_from_a_coroutine(airflow3):
    async def work():
        await Variable.aset("size", {"a": 1}, serialize_json=True)
        found = await Variable.aget("size", deserialize_json=True), await Variable.akeys()
        await Variable.adelete("size")
        return [*found, Variable.get_variable_from_secrets("size")]

    with DAG("d") as dag:
        task(lambda: asyncio.run(work()), task_id="work")()
    with Kit() as kit:
        assert kit.run(dag)["work"].result == [{"a": 1}, ["size"], None]


def test_a_connection_is_described_without_its_secrets():
    connection = Connection("db", uri="http://ada:hunter22@example.com?token=abcdef")

    assert "example.com" in connection.log_info()
    assert "hunter22" not in connection.log_info() + connection.debug_info()
    assert "abcdef" not in connection.log_info()


def test_a_dag_bag_keeps_the_warnings_of_files_and_finds_unknown_pools(empty_home, tmp_path):
    file = tmp_path / "old.py"
    file.write_text(
        "import warnings\nfrom windward import DAG, EmptyOperator\nwarnings.warn('old')\n"
        "with DAG('d'):\n    EmptyOperator(task_id='a', pool='gpu')\n"
    )
    with warnings.catch_warnings(action="always"), pytest.warns(UserWarning, match="old"):
        bag = DagBag(file, known_pools={"default_pool"})

    assert bag.captured_warnings == {str(file): (f"{file}:3: UserWarning: old",)}
    assert [(warning.dag_id, "gpu" in warning.message) for warning in bag.dag_warnings] == [("d", True)]


def ids(nodes):
    return [node.node_id for node in nodes]


def test_a_group_knows_its_children_and_its_neighbours(both_dialects):
    with DAG("d", schedule=None) as dag:
        start, first = EmptyOperator(task_id="start"), EmptyOperator(task_id="first")
        with TaskGroup("g") as group:
            b, a = EmptyOperator(task_id="b"), EmptyOperator(task_id="a")
            with TaskGroup("in") as inner:
                EmptyOperator(task_id="c")
            inner >> a >> b
        with TaskGroup("h") as last:
            EmptyOperator(task_id="d")
        start >> first >> group >> last

    assert (group["a"], group["in"]) == (a, inner)
    with pytest.raises(KeyError, match=r"has no task or group 'g\.a'"):
        group["g.a"]
    assert ids(group.topological_sort()) == ids(group.hierarchical_alphabetical_sort()) == ["g.in", "g.a", "g.b"]
    assert list(dag.task_group.get_task_group_dict()) == [None, "g", "g.in", "h"]
    assert (group.downstream_group_ids, last.upstream_group_ids) == ({"h"}, {"g"})
    assert (group.upstream_list, group.get_flat_relative_ids(upstream=True)) == ([first], {"start", "first"})
    assert [start.get_flat_relative_ids(depth=depth) for depth in (0, 2)] == [set(), {"first", "g.in.c"}]


def test_a_task_finds_the_setups_that_it_needs(both_dialects):
    with DAG("d", schedule=None) as dag:
        setup, work, teardown, later = (EmptyOperator(task_id=name) for name in ("setup", "work", "teardown", "later"))
        setup >> work >> [teardown.as_teardown(setups=setup), later]

    assert ids(work.get_upstreams_only_setups_and_teardowns()) == ["setup", "teardown"]
    assert ids(later.get_upstreams_only_setups()) == []
    assert ids(later.get_upstreams_follow_setups()) == ["setup", "teardown", "work"]
    assert ids(dag.tasks_upstream_of_teardowns) == ["setup", "work"]


def test_a_mapped_task_describes_its_input(both_dialects):
    with DAG("d", schedule=None):
        commands = task(lambda: ["true"], task_id="commands")()
        dynamic = BashOperator.partial(task_id="dynamic").expand(bash_command=commands)
        fixed = BashOperator.partial(task_id="fixed").expand(bash_command=["a", "b"], cwd=["x", "y", "z"])

    assert dynamic.expand_input.value == {"bash_command": commands}
    assert list(commands.operator.iter_mapped_dependants()) == [dynamic]
    assert list(dynamic.iter_mapped_dependencies()) == [commands.operator]
    assert fixed.get_parse_time_mapped_ti_count() == 6
    with pytest.raises(RuntimeError, match="known only after task 'commands' has run"):
        dynamic.get_parse_time_mapped_ti_count()


def test_a_mapped_task_has_the_templated_fields_of_its_class_and_can_be_unmapped(both_dialects):
    with DAG("d", schedule=None) as dag:
        mapped = BashOperator.partial(task_id="mapped", cwd="/").expand(bash_command=["true"])
    unmapped = mapped.unmap({"bash_command": "ls"})

    assert mapped.template_fields == BashOperator.template_fields
    assert (type(unmapped), unmapped.bash_command, unmapped.cwd) == (BashOperator, "ls", "/")
    assert dag.test(DATE).state == "success"


def test_a_task_reads_another_instance_with_or_without_its_dag(airflow2):
    @task
    def look(ti, dag_run):
        ti.log.info("from the instance")
        sibling = dag_run.get_task_instance("echo", map_index=1)
        sibling.render_templates()
        stored = TaskInstance.get_task_instance("d", dag_run.run_id, "echo", 1)
        return {
            "rendered": sibling.task.bash_command,
            "count": stored.expanded_ti_count,
            "stored": [stored.task, stored.operator, stored.pool, stored.priority_weight, stored.pid],
            "own": [ti.pid, ti.is_mapped, ti.next_try_number, ti.queued_dttm <= ti.start_date, ti.id != stored.id],
            "run": [dag_run.is_backfill, len(dag_run.task_instances), dag_run.model_dump(mode="json")["logical_date"]],
        }

    with DAG("d", schedule=None) as dag:
        BashOperator.partial(task_id="echo", pool="small").expand(bash_command=["true", "echo {{ ds }}"]) >> look()
    with Kit() as kit:
        result = kit.run(dag, logical_date=DATE)["look"]

    assert result.result == {
        "rendered": "echo 2024-03-01",
        "count": 2,
        "stored": [None, "BashOperator", "small", 2, None],
        "own": [os.getpid(), False, 2, True, True],
        "run": [False, 3, "2024-03-01T00:00:00+00:00"],
    }
    assert "from the instance" in result.log


def test_a_task_instance_knows_that_it_has_resumed(airflow2):
    class Defers(BaseOperator):
        def execute(self, context):
            assert context["ti"].next_method is None
            self.defer(trigger=TimeDeltaTrigger(timedelta(0)), method_name="done", kwargs={"size": 1})

        def done(self, context, event, size):
            return [context["ti"].next_method, context["ti"].next_kwargs]

    with DAG("d", schedule=None) as dag:
        Defers(task_id="defers")
    with Kit() as kit:
        assert kit.run(dag)["defers"].result == ["done", {"size": 1}]


def test_tags_can_be_an_xcom(both_dialects):
    tags = DAG("d", schedule=None, tags=["a"]).tags

    assert values.decode(values.encode(tags)) == tags
