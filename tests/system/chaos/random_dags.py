"""Random DAGs, as the specs that a load of their files would give."""

from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from windward.model.assets import AllOf, AnyOf, AssetSpec, AssetUpdated, uri_key
from windward.model.dialects import Dialect
from windward.model.schedules import CronIntervals, CronTriggers, Never, Once, Timing
from windward.model.spec import DEFAULT_POOL, DagSpec, GraphSpec, GroupSpec, TaskSpec
from windward.model.states import CallbackEvent, TriggerRule

HOUR = timedelta(hours=1)
#: The clock starts between these, which bound every schedule so that work can end.
FIRST_DATE = datetime(2024, 1, 1, tzinfo=UTC)
LAST_DATE = FIRST_DATE + 2 * HOUR
POOL = "narrow"

_RULES = [rule for rule in TriggerRule if rule is not TriggerRule.ALL_DONE_SETUP_SUCCESS]
_TASK_CALLBACKS = (CallbackEvent.SUCCESS, CallbackEvent.FAILURE, CallbackEvent.RETRY)


def assets_of(number):
    """A DAG consumes only those of lower numbers, or events would go round for ever."""
    return [AssetSpec(f"x://{number}/{name}", f"{number}{name}") for name in "ab"]


def dag(dice, number):
    schedule = dice.choice([CronIntervals("0 * * * *", "UTC"), CronTriggers(("0 * * * *",), "UTC"), Once(), Never()])
    timing = Timing(schedule=schedule, start=FIRST_DATE, end=LAST_DATE, catchup=dice.chance(0.7))
    if number and dice.chance(0.6):
        keys = [uri_key(asset.uri) for lower in range(number) for asset in assets_of(lower)]
        wanted = tuple(map(AssetUpdated, dice.sample(keys, dice.randint(1, 2))))
        timing = Timing(schedule=Never(), assets=dice.choice([AllOf, AnyOf])(wanted))
    return with_new_limits(dice, DagSpec(dag_id=f"d{number}", dialect=dice.choice(list(Dialect)), timing=timing))


def with_new_limits(dice, spec):
    return replace(spec, max_active_runs=dice.choice([1, 2, 16]), max_active_tasks=dice.choice([None, None, 1, 2]))


def graph(dice, number, executors):
    """Names repeat from one graph to the next, so that an edit changes tasks as well as adding and removing them."""
    tasks, groups = [], []
    for name in "abcdef"[: dice.randint(1, 6)]:
        earlier = [each for each in tasks if not each.is_teardown]
        parents = dice.sample(earlier, min(len(earlier), dice.choice([0, 1, 1, 1, 2, 3])))
        task = _task(dice, name, parents, number, executors)
        source = next((each.task_id for each in parents if _is_plain(each) and not each.is_noop), dice.randint(0, 3))
        if tasks and tasks[-1].group and dice.chance(0.6):
            task = replace(task, group=tasks[-1].group, upstream=tuple({*task.upstream, tasks[-1].task_id}))
        elif dice.chance(0.12):
            groups.append(GroupSpec(group_id=f"g{name}", label=name, map_length=source))
            task = replace(task, group=f"g{name}")
        elif dice.chance(0.15):
            task = replace(task, map_length=source)
        elif dice.chance(0.15):
            task = replace(task, is_setup=True, trigger_rule=TriggerRule.ALL_SUCCESS)
        tasks.append(replace(task, upstream=tuple(sorted(task.upstream))))
    for setup in [each for each in tasks if each.is_setup and dice.chance(0.8)]:
        work = [each.task_id for each in tasks if setup.task_id in each.upstream and not each.is_teardown]
        rule, upstream = TriggerRule.ALL_DONE_SETUP_SUCCESS, (setup.task_id, *work)
        tasks.append(TaskSpec(task_id=f"undo_{setup.task_id}", upstream=upstream, is_teardown=True, trigger_rule=rule))
    return GraphSpec(
        tasks=tuple(tasks),
        groups=tuple(groups),
        callbacks=(CallbackEvent.SUCCESS, CallbackEvent.FAILURE) * dice.chance(0.2),
        run_timeout=HOUR if dice.chance(0.1) else None,
        fail_fast=dice.chance(0.05),
    )


def _is_plain(task):
    return task.map_length is None and not task.group


def _task(dice, name, parents, number, executors):
    task = TaskSpec(
        task_id=name,
        upstream=tuple(each.task_id for each in parents),
        trigger_rule=dice.choice(_RULES) if dice.chance(0.4) else TriggerRule.ALL_SUCCESS,
        depends_on_past=dice.chance(0.08),
    )
    if dice.chance(0.1):
        return replace(task, is_noop=True)
    return replace(
        task,
        wait_for_downstream=task.depends_on_past and name in "ace",
        is_poke_sensor=dice.chance(0.1),
        retries=dice.choice([0, 0, 1, 2]),
        retry_delay=timedelta(minutes=dice.choice([0, 5])),
        pool=POOL if dice.chance(0.3) else DEFAULT_POOL,
        pool_slots=dice.choice([1, 1, 1, 2]),
        priority_weight=dice.randint(1, 3),
        max_active_per_dag=1 if dice.chance(0.1) else None,
        max_active_per_run=1 if dice.chance(0.1) else None,
        executor=dice.choice(executors),
        outlets=(dice.choice(assets_of(number)),) * dice.chance(0.35),
        callbacks=_TASK_CALLBACKS * dice.chance(0.2),
    )
