"""Arguments that are accepted, so that files load, but have no effect. Each gets a warning with its line."""

from collections.abc import Iterator

from windward.model.assets import spell
from windward.model.errors import suggestion
from windward.model.fleet import ExecutorName
from windward.sdk import pods, priorities, runtime
from windward.sdk.arguments import text_of
from windward.sdk.assets import Asset
from windward.sdk.dag import DAG
from windward.sdk.defaults import argument_names
from windward.sdk.operator import BaseOperator
from windward.sdk.partitions.timetables import PartitionedAssetTimetable


def warnings_about(dag: DAG) -> Iterator[str]:
    if task := next((task for task in dag.tasks if task.resources), None):
        yield f"line {task.defined_at.line}: resources has no effect: tasks are not limited in CPU or memory"
    if not dag.dialect.rules.checks_slas and (task := next((task for task in dag.tasks if task.sla), None)):
        yield f"line {task.defined_at.line}: sla has no effect in Airflow 3: give the DAG a deadline instead"
    yield from _asset_warnings(dag)
    yield from _weight_warnings(dag)
    yield from _executor_warnings(dag)
    yield from _default_args_warnings(dag)
    yield from _outlet_warnings(dag)


def executor_of(task: BaseOperator) -> ExecutorName:
    return runtime.settings().executors.of_task(task.executor and text_of(task.executor), task.queue)


def _asset_warnings(dag: DAG) -> Iterator[str]:
    used = (*dag.awaited_assets, *(each for task in dag.tasks for each in (*task.inlets, *task.outlets)))
    for asset in dict.fromkeys(each for each in used if isinstance(each, Asset) and each.access_control.restricts):
        yield (
            f"line {dag.defined_at.line}: the access_control of asset {asset.name!r} has no effect: "
            "there are no teams, so its events reach every consumer"
        )
    if isinstance(timetable := dag.timetable, PartitionedAssetTimetable):
        for given in timetable.partition_mapper_config:
            if not timetable.parts_meant_by(given):
                yield (
                    f"line {dag.defined_at.line}: the mapper for {spell(given.condition())} has no effect: "
                    "name the asset as assets= does"
                )


def _weight_warnings(dag: DAG) -> Iterator[str]:
    for task in (task for task in dag.tasks if priorities.is_own(task.weight_rule)):
        try:
            priorities.weights_of(task)
        except priorities.NeedsARun as attribute:
            yield (
                f"line {task.defined_at.line}: weight_rule has no effect: it is asked before there is a run, so it "
                f"cannot read ti.{attribute}. priority_weight counts instead"
            )
            return


def _executor_warnings(dag: DAG) -> Iterator[str]:
    settings, found = runtime.settings(), dict[str, int]()
    for task in dag.tasks:
        executor, line = executor_of(task), task.defined_at.line
        if task.executor and not settings.executors.named(text_of(task.executor)):
            found.setdefault(f"{task.executor} is not in [core] executor, so only a test can run this DAG", line)
        if task.executor_config and executor is not ExecutorName.KUBERNETES:
            found.setdefault("executor_config has no effect: only KubernetesExecutor reads it", line)
        elif task.executor_config:
            for key in (str(each) for each in task.executor_config if each not in pods.KEYS):
                fix = suggestion(key, pods.KEYS, "Put it in a pod_override.")
                found.setdefault(f"{key!r} of executor_config has no effect. {fix}", line)
        if task.queue != settings.operators.default_queue and executor is ExecutorName.LOCAL:
            found.setdefault("queue has no effect: the task runs on the server's machine", line)
    return (f"line {line}: {text}" for text, line in found.items())


def _default_args_warnings(dag: DAG) -> Iterator[str]:
    taken = set[str]().union(*map(argument_names, {task.operator_class for task in dag.tasks}))
    for name in [each for each in dag.default_args if taken and each not in taken and each != "provide_context"]:
        of_dag = "Give it to the DAG itself." if name in argument_names(DAG) or name == "schedule_interval" else ""
        fix = of_dag or suggestion(str(name), taken)
        yield f"line {dag.defined_at.line}: no task takes {name!r} of default_args. {fix}".removesuffix(". ")


def _outlet_warnings(dag: DAG) -> Iterator[str]:
    for task in dag.tasks:
        for outlet in task.outlets:
            if isinstance(outlet, str):
                yield f"line {task.defined_at.line}: the outlet {outlet!r} is text, and emits nothing: make it an asset"
