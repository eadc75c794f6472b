"""Check that no limit is exceeded. Lowering a limit stops nothing, so each is checked only when something starts."""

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
            is_subdag = spec_of(dag).parent  # A task that was already running starts it.
            require(is_subdag or not (dag.paused or dag.problem), "a DAG that is paused or broken gets no run", run)


def _check_launch(commit, core, task):
    after, spec = commit.after, commit.spec(task)
    run = after.runs[task.run]
    dag, backfill = after.dags[run.dag_id], after.backfills.get(run.backfill)
    require(not dag.problem, "nothing starts from a broken file", task)
    ignores_pause = (backfill and backfill.despite_pause) or (spec_of(dag).parent and run.run_type == "backfill")
    require(not dag.paused or ignores_pause, "nothing starts in a paused DAG", task)
    with_process = [after.tasks[key] for key in map(key_of, after.launches.values()) if key in after.tasks]
    awake = [task for task in with_process if why(task) != "asleep"]
    require(len(awake) <= core.parallelism, "parallelism holds", awake)
    if spec.pool == DEFAULT_POOL:
        _check_pool(commit, spec.pool, core.default_pool_task_slot_count, awake)
    if (wait := after.waits.get(key_of(task))) and wait.holds_slots:
        return  # It kept its other slots while it waited.
    holding = {*with_process, *(after.tasks[key] for key, wait in after.waits.items() if wait.holds_slots)}
    if spec.pool != DEFAULT_POOL:
        _check_pool(commit, spec.pool, after.pools.get(spec.pool, 0), holding)
    if limit := spec_of(dag).max_active_tasks:
        scope = [
            task
            for task in awake
            if task.run == run.id or (run.dialect == "2" and after.runs[task.run].dag_id == run.dag_id)
        ]
        require(len(scope) <= limit, "max_active_tasks holds", scope)
    same_task = [
        other for other in holding if (after.runs[other.run].dag_id, other.task_id) == (run.dag_id, task.task_id)
    ]
    # Runs on different graphs can disagree on a task's limit, and the looser one may have started in this commit too.
    if len({after.runs[task.run].graph for task in same_task}) == 1:
        require(
            len(same_task) <= (spec.max_active_per_dag or len(same_task)), "max_active_tis_per_dag holds", same_task
        )
    in_run = [task for task in same_task if task.run == run.id]
    require(len(in_run) <= (spec.max_active_per_run or len(in_run)), "max_active_tis_per_dagrun holds", in_run)


def _check_pool(commit, name, slots, holders):
    in_pool = [task for task in holders if commit.spec(task).pool == name]
    require(sum(commit.spec(task).pool_slots for task in in_pool) <= slots, "a pool's size holds", name, in_pool)


def _check_start(commit, run):
    after = commit.after
    if any(isinstance(command, CreateBackfill | UpdateBackfill | SetPaused) for command in commit.commands):
        return

    def active_backfill(run):
        return run.backfill if run.backfill and not after.backfills[run.backfill].ended_at else None

    running = [other for other in after.runs.values() if other.dag_id == run.dag_id and other.state == "running"]
    peers = [other for other in running if active_backfill(other) == active_backfill(run)]
    limits = after.backfills[run.backfill] if active_backfill(run) else spec_of(after.dags[run.dag_id])
    require(len(peers) <= limits.max_active_runs, "max_active_runs holds", peers)
