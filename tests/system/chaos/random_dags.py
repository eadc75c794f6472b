"""Random DAGs, as the specs that parsing their files would give."""

from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from windward.model.assets import AllOf, AnyOf, AssetSpec, AssetUpdated, uri_key
from windward.model.dialects import Dialect
from windward.model.schedules import CronIntervalSchedule, CronTriggerSchedule, Never, Once, Timing
from windward.model.spec import (
    DEFAULT_POOL,
    DagSpec,
    ExternalReference,
    GraphSpec,
    GroupSpec,
    LoopSpec,
    ParentTask,
    TaskSpec,
)
from windward.model.states import CallbackEvent, TriggerRule

HOUR = timedelta(hours=1)
#: Every schedule lies between these dates, so that the work ends. The clock starts between them.
FIRST_DATE = datetime(2024, 1, 1, tzinfo=UTC)
LAST_DATE = FIRST_DATE + 2 * HOUR
POOL = "narrow"
#: The ids of a graph's loop, of that loop's gate, and of the task that runs a SubDAG.
LOOP, GATE, SUBDAG_TASK = "loop", "gate", "b"
MAX_ITERATIONS = 3

_RULES = [rule for rule in TriggerRule if rule is not TriggerRule.ALL_DONE_SETUP_SUCCESS]
_TASK_CALLBACKS = (CallbackEvent.SUCCESS, CallbackEvent.FAILURE, CallbackEvent.RETRY)


def assets_of(number):
    """Return the assets that a DAG produces. Only DAGs with higher numbers consume them, so there are no cycles."""
    return [AssetSpec(f"x://{number}/{name}", f"{number}{name}") for name in "ab"]


def dag(rng, number):
    schedule = rng.choice(
        [CronIntervalSchedule("0 * * * *", "UTC"), CronTriggerSchedule(("0 * * * *",), "UTC"), Once(), Never()]
    )
    timing = Timing(schedule=schedule, start=FIRST_DATE, end=LAST_DATE, catchup=rng.chance(0.7))
    if number and rng.chance(0.6):
        keys = [uri_key(asset.uri) for lower in range(number) for asset in assets_of(lower)]
        wanted = tuple(map(AssetUpdated, rng.sample(keys, rng.randint(1, 2))))
        timing = Timing(schedule=Never(), assets=rng.choice([AllOf, AnyOf])(wanted))
    return with_new_limits(rng, DagSpec(dag_id=f"d{number}", dialect=rng.choice(list(Dialect)), timing=timing))


def with_new_limits(rng, spec):
    return replace(spec, max_active_runs=rng.choice([1, 2, 16]), max_active_tasks=rng.choice([None, None, 1, 2]))


def graph(rng, number, executors, sizes=(1, 6)):
    """Return a random graph. Task ids repeat between graphs, so an edit can change, add and remove tasks."""
    tasks, groups = [], []
    for name in "abcdef"[: rng.randint(*sizes)]:
        earlier = [task for task in tasks if not task.is_teardown]
        parents = rng.sample(earlier, min(len(earlier), rng.choice([0, 1, 1, 1, 2, 3])))
        task = _task(rng, name, parents, number, executors)
        source = next((spec.task_id for spec in parents if _is_plain(spec) and not spec.is_noop), rng.randint(0, 3))
        if tasks and tasks[-1].group and rng.chance(0.6):
            task = replace(task, group=tasks[-1].group, upstream=tuple({*task.upstream, tasks[-1].task_id}))
        elif rng.chance(0.12):
            groups.append(GroupSpec(group_id=f"g{name}", label=name, map_length=source))
            task = replace(task, group=f"g{name}")
        elif rng.chance(0.15):
            task = replace(task, map_length=source)
        elif rng.chance(0.15):
            task = replace(task, is_setup=True, trigger_rule=TriggerRule.ALL_SUCCESS)
        tasks.append(replace(task, upstream=tuple(sorted(task.upstream))))
    for setup in [task for task in tasks if task.is_setup and rng.chance(0.8)]:
        work = [task.task_id for task in tasks if setup.task_id in task.upstream and not task.is_teardown]
        rule, upstream = TriggerRule.ALL_DONE_SETUP_SUCCESS, (setup.task_id, *work)
        tasks.append(TaskSpec(task_id=f"undo_{setup.task_id}", upstream=upstream, is_teardown=True, trigger_rule=rule))
    return GraphSpec(
        tasks=tuple(tasks),
        groups=tuple(groups),
        callbacks=(CallbackEvent.SUCCESS, CallbackEvent.FAILURE) * rng.chance(0.2),
        run_timeout=HOUR if rng.chance(0.1) else None,
        fail_fast=rng.chance(0.05),
    )


def with_loop(rng, spec):
    """Return the graph with some consecutive tasks in a loop, and its edges as `add_gate` leaves them."""
    work = [task for task in spec.tasks if not task.is_teardown]
    first = rng.randrange(len(work))
    chosen = work[first : first + rng.randint(1, 2)]
    groups = {task.group for task in chosen} - {None}
    chosen = [task for task in work if task in chosen or task.group in groups]
    before = work[: work.index(chosen[0])]
    # A teardown is in the loop if its setup and all of its work are.
    members = {task.task_id for task in chosen}
    teardowns = [task for task in spec.tasks if task.is_teardown and members.issuperset(task.upstream)]
    leaves = tuple(sorted(members.difference(*(task.upstream for task in chosen))))
    if len(leaves) > 1:
        chosen.append(TaskSpec(task_id="join", upstream=leaves, is_noop=True))
        leaves = ("join",)
    rule = rng.choice([TriggerRule.ALL_SUCCESS, TriggerRule.ALL_DONE])
    gate = TaskSpec(task_id=GATE, upstream=leaves, trigger_rule=rule, retries=rng.randint(0, 1))
    inside = [*chosen, *teardowns, gate]

    def length_outside(length):
        return 2 if length in members else length

    def after_gate(task):
        upstream = sorted({GATE if name in members else name for name in task.upstream})
        return replace(task, upstream=tuple(upstream), map_length=length_outside(task.map_length))

    tasks = before + [replace(task, group=task.group or LOOP) for task in inside]
    tasks += [after_gate(task) for task in spec.tasks if task not in before and task not in inside]
    all_groups = [GroupSpec(group_id=LOOP, label=LOOP, loop=LoopSpec(GATE, MAX_ITERATIONS))]
    for group in spec.groups:
        if group.group_id in groups:
            all_groups.append(replace(group, parent=LOOP))
        else:
            all_groups.append(replace(group, map_length=length_outside(group.map_length)))
    return replace(spec, tasks=tuple(tasks), groups=tuple(all_groups))


def tasks_in_loop(spec):
    groups = {group.group_id for group in spec.groups if LOOP in (group.group_id, group.parent)}
    return [task.task_id for task in spec.tasks if task.group in groups]


def subdag_id(dag_id):
    return f"{dag_id}.{SUBDAG_TASK}"


def with_subdag(spec):
    """Return a DAG's spec as the parent of a SubDAG, and the spec of that."""
    child = DagSpec(
        dag_id=subdag_id(spec.dag_id),
        dialect=Dialect.TWO,
        timing=Timing(schedule=Never(), start=FIRST_DATE - HOUR),
        parent=ParentTask(spec.dag_id, SUBDAG_TASK),
        policies=spec.policies,
    )
    reference = ExternalReference("triggers", child.dag_id, SUBDAG_TASK)
    return replace(spec, dialect=Dialect.TWO, references=(reference,)), child


def parent_graph(rng, number, executors):
    """Return a random graph in which one task runs a SubDAG."""
    while True:
        spec = graph(rng, number, executors, sizes=(2, 3))
        first, task, *rest = spec.tasks
        if _is_plain(task) and not task.is_noop:
            task = replace(task, subdag=subdag_id(f"d{number}"), is_poke_sensor=False, pool=DEFAULT_POOL)
            return replace(spec, tasks=(first, task, *rest))


def _is_plain(task):
    return task.map_length is None and not task.group


def _task(rng, name, parents, number, executors):
    task = TaskSpec(
        task_id=name,
        upstream=tuple(spec.task_id for spec in parents),
        trigger_rule=rng.choice(_RULES) if rng.chance(0.4) else TriggerRule.ALL_SUCCESS,
        depends_on_past=rng.chance(0.08),
    )
    if rng.chance(0.1):
        return replace(task, is_noop=True)
    return replace(
        task,
        wait_for_downstream=task.depends_on_past and name in "ace",
        is_poke_sensor=rng.chance(0.15),
        retries=rng.choice([0, 0, 1, 2]),
        retry_delay=timedelta(minutes=rng.choice([0, 5])),
        pool=POOL if rng.chance(0.3) else DEFAULT_POOL,
        pool_slots=rng.choice([1, 1, 1, 2]),
        priority_weight=rng.randint(1, 3),
        max_active_per_dag=1 if rng.chance(0.1) else None,
        max_active_per_run=1 if rng.chance(0.1) else None,
        executor=rng.choice(executors),
        outlets=(rng.choice(assets_of(number)),) * rng.chance(0.35),
        callbacks=_TASK_CALLBACKS * rng.chance(0.2),
    )
