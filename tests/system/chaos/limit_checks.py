"""No limit is passed. Lowering one stops nothing, so each is judged when something starts."""

from windward.model.spec import DEFAULT_POOL
from windward.protocol.commands import CreateBackfill, SetPaused, UpdateBackfill

from system.chaos.invariants import require
from system.chaos.snapshot import key_of, spec_of, why


def check(commit, core):
    for launch in commit.launches:
        _check_launch(commit, core, commit.after.tasks[key_of(launch)])
    for run in commit.runs:
        earlier = commit.before.runs.get(run.id)
        if run.state == "running" and not (earlier and earlier.state == "running"):
            _check_start(commit, run)
        if not earlier and run.run_type in ("scheduled", "asset_triggered"):
            dag = commit.after.dags[run.dag_id]
            require(not dag.paused and not dag.problem, "a DAG that is paused or broken gets no run", run)


def _check_launch(commit, core, task):
    after, spec = commit.after, commit.spec(task)
    run = after.runs[task.run]
    dag, backfill = after.dags[run.dag_id], after.backfills.get(run.backfill)
    require(not dag.problem, "nothing starts from a broken file", task)
    require(not dag.paused or (backfill and backfill.despite_pause), "nothing starts in a paused DAG", task)
    with_process = [after.tasks[key] for key in map(key_of, after.launches.values()) if key in after.tasks]
    awake = [each for each in with_process if why(each) != "asleep"]
    require(len(awake) <= core.parallelism, "parallelism holds", awake)
    if spec.pool == DEFAULT_POOL:
        _check_pool(commit, spec.pool, core.default_pool_task_slot_count, awake)
    if (wait := after.waits.get(key_of(task))) and wait.keeps_place:
        return  # It had the rest all the while.
    holding = {*with_process, *(after.tasks[key] for key, each in after.waits.items() if each.keeps_place)}
    if spec.pool != DEFAULT_POOL:
        _check_pool(commit, spec.pool, after.pools.get(spec.pool, 0), holding)
    if most := spec_of(dag).max_active_tasks:
        scope = [
            each
            for each in awake
            if each.run == run.id or (run.dialect == "2" and after.runs[each.run].dag_id == run.dag_id)
        ]
        require(len(scope) <= most, "max_active_tasks holds", scope)
    twins = [each for each in holding if (after.runs[each.run].dag_id, each.task_id) == (run.dag_id, task.task_id)]
    # Runs on different graphs can disagree on a task's limit, and the looser one may have started in this commit too.
    if len({after.runs[each.run].graph for each in twins}) == 1:
        require(len(twins) <= (spec.max_active_per_dag or len(twins)), "max_active_tis_per_dag holds", twins)
    in_run = [each for each in twins if each.run == run.id]
    require(len(in_run) <= (spec.max_active_per_run or len(in_run)), "max_active_tis_per_dagrun holds", in_run)


def _check_pool(commit, name, slots, holders):
    in_pool = [each for each in holders if commit.spec(each).pool == name]
    require(sum(commit.spec(each).pool_slots for each in in_pool) <= slots, "a pool's size holds", name, in_pool)


def _check_start(commit, run):
    after = commit.after
    if any(isinstance(each, CreateBackfill | UpdateBackfill | SetPaused) for each in commit.commands):
        return

    def under_way(each):
        return each.backfill if each.backfill and not after.backfills[each.backfill].ended_at else None

    running = [each for each in after.runs.values() if each.dag_id == run.dag_id and each.state == "running"]
    peers = [each for each in running if under_way(each) == under_way(run)]
    limits = after.backfills[run.backfill] if under_way(run) else spec_of(after.dags[run.dag_id])
    require(len(peers) <= limits.max_active_runs, "max_active_runs holds", peers)
