"""The questions that people ask, with errors that help when a name is wrong."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from windward.model.dialects import Dialect
from windward.model.errors import ConflictError, NotFoundError, suggestion
from windward.model.phrases import Phrase
from windward.model.records import Attempt, Dag, DagFile, Pool, Run, TaskInstance, TaskKey, Wait
from windward.model.spec import DEFAULT_POOL
from windward.model.states import TaskState
from windward.model.waits import Asking
from windward.scheduler.reading import visibility
from windward.secrets.masking import secrets_of_environment
from windward.secrets.shared import SharedMasker
from windward.settings import Settings, environment_with_file
from windward.store import code, dags, records, runs, vault
from windward.store.columns import cipher_of
from windward.store.database import Transaction


def current_dags(tx: Transaction) -> list[Dag]:
    return [dag for dag in dags.every(tx) if not dag.removed_at]


def dag(tx: Transaction, dag_id: str) -> Dag:
    """A DAG, also one whose file is gone: its history is still there."""
    if found := dags.named(tx, dag_id):
        return found
    raise unknown_dag(dag_id, [each.dag_id for each in current_dags(tx)], len(dags.broken_files(tx)))


def check_defined(of: Dag) -> None:
    if of.removed_at:
        raise ConflictError(
            Phrase("No file defines {dag} now, so none of its tasks can run. Put its file back first.", dag=of.dag_id)
        )


def check_unused(tx: Transaction, dag_id: str, run_id: str | None, date: datetime | None) -> None:
    """That a new run can have this id and this logical date."""
    if run_id and runs.named(tx, dag_id, run_id):
        raise ConflictError(
            Phrase("DAG '{dag}' already has a run '{run}'. Give another run id or date.", dag=dag_id, run=run_id)
        )
    if date and (other := runs.dated(tx, dag_id, date)):
        raise ConflictError(
            Phrase(
                "DAG '{dag}' already has a run for that logical date: {run}. Give another date.",
                dag=dag_id,
                run=other.run_id,
            )
        )


def path_of(tx: Transaction, dag_id: str) -> str | None:
    found = dags.named(tx, dag_id)
    return found.path if found and not found.removed_at else None


def stored_files(tx: Transaction) -> dict[str, Dialect | None]:
    dialects = {each.path: each.spec.dialect for each in current_dags(tx)}
    return {file.path: dialects.get(file.path) for file in records.fetch(tx, DagFile)}


def run(tx: Transaction, dag_id: str, run_id: str | None, date: datetime | None = None) -> Run:
    """The run with that id, else the one with that logical date; with neither, the latest."""
    if run_id and (found := runs.named(tx, dag_id, run_id) or (date and runs.dated(tx, dag_id, date))):
        return found
    dag(tx, dag_id)
    recent = runs.listing(tx, dag_id, limit=100)
    if not recent:
        raise NotFoundError(f"DAG {dag_id!r} has no runs yet. `windward dags trigger` makes one.")
    if run_id is None:
        return recent[0]
    fix = suggestion(run_id, [each.run_id for each in recent], f"Its latest is {recent[0].run_id}.")
    raise NotFoundError(f"DAG {dag_id!r} has no run {run_id!r}. {fix}")


def tasks_with_attempts(tx: Transaction, of: Run) -> list[tuple[TaskInstance, list[Attempt]]]:
    """In the order of the run's graph."""
    position = {task.task_id: index for index, task in enumerate(code.get_graph(tx, of.graph).tasks)}
    attempts = runs.attempts(tx, of.id)
    tasks = sorted(runs.tasks(tx, of.id), key=lambda task: (position.get(task.task_id, len(position)), task.map_index))
    return [(task, attempts.get(task.key, [])) for task in tasks]


def attempt(tx: Transaction, of: Run, task_id: str, map_index: int, try_number: int | None) -> Attempt:
    """The one with that number; with none, the last."""
    instance, attempts = task(tx, of, task_id, map_index)
    if not attempts:
        why = instance.reason or "it has no code to run"
        raise NotFoundError(f"Task {task_id!r} has not run in {of.run_id}, so it has no log: {why}.")
    if found := [each for each in attempts if try_number in (None, each.try_number)]:
        return found[-1]
    raise NotFoundError(
        f"Task {task_id!r} has no try {try_number} in {of.run_id}. Its last is {attempts[-1].try_number}."
    )


def task(tx: Transaction, of: Run, task_id: str, map_index: int) -> tuple[TaskInstance, list[Attempt]]:
    instances, attempts = runs.tasks(tx, of.id, task_id), runs.attempts(tx, of.id, task_id)
    for instance in (*instances, *replaced_instances(instances, attempts)):
        if instance.map_index == map_index:
            return instance, attempts.get(instance.key, [])
    known = [each.task_id for each in runs.tasks(tx, of.id)]
    name = task_id if map_index < 0 else f"{task_id}[{map_index}]"
    fix = suggestion(task_id, known, "`windward tasks list` shows its tasks.")
    raise NotFoundError(f"Run {of.run_id} of DAG {of.dag_id!r} has no task {name!r}. {fix}")


def replaced_instances(
    instances: Iterable[TaskInstance], attempts: Mapping[TaskKey, list[Attempt]]
) -> list[TaskInstance]:
    """Return a removed instance for each key that has attempts and is not among `instances`.

    A re-run replaces the instances of a task that has become mapped, or has stopped being. Their attempts stay.
    """
    present = {instance.key for instance in instances}
    return [
        TaskInstance(
            **key._asdict(),
            state=TaskState.REMOVED,
            try_number=tries[-1].try_number,
            started_at=tries[-1].started_at,
            ended_at=tries[-1].ended_at,
        )
        for key, tries in attempts.items()
        if key not in present
    ]


def open_questions(tx: Transaction) -> list[tuple[Run, Wait, Asking]]:
    """What tasks are waiting for people to answer, oldest first."""
    waits = runs.waits_of_tasks_in(tx, TaskState.AWAITING_INPUT)
    return [(runs.by_id(tx, wait.run), wait, wait.awaited) for wait in waits if isinstance(wait.awaited, Asking)]


def question_id(asked: Wait) -> str:
    """Return the id by which an answer names its question. It only has to differ from its task's earlier ones."""
    return asked.id[:8]


def check_is_current(answered: str | None, asked: Wait) -> None:
    """Refuse an answer that names another question than the one which its task is asking now."""
    if answered is not None and answered != question_id(asked):
        raise ConflictError(
            Phrase(
                "The answer was not taken, since its question has been answered or asked again. "
                "Read what task {task} asks now, and answer that.",
                task=asked.task_id,
            )
        )


def producers(tx: Transaction, keys: Iterable[str]) -> dict[str, list[str]]:
    """For each asset key, the tasks that have it as an outlet."""
    found: dict[str, list[str]] = {key: [] for key in keys}
    if not found:
        return found
    hidden = visibility.hidden_dags(tx)
    for producer in (*current_dags(tx), *hidden.values()):
        outlets = [use for use in producer.spec.assets if use.role == "outlet" and not producer.removed_at]
        for use in outlets:
            name = f"{producer.dag_id}.{use.task_id}"
            if producer.dag_id in hidden:
                name = Phrase("a task that you may not see")
            elif producer.paused:
                name += " (paused)"
            for key in found.keys() & use.asset.keys:
                found[key].append(name)
    return found


def known_secrets(tx: Transaction, settings: Settings, into: SharedMasker | None = None) -> SharedMasker:
    """Return a masker for the secrets of the environment and of all Variables and connections, or update `into`."""
    more_names = settings.core.sensitive_var_conn_names
    masker = into or SharedMasker(secrets_of_environment(environment_with_file(settings), more_names))
    for source, secrets in vault.secrets_by_source(tx, cipher_of(tx), more_names).items():
        masker.set_source(source, secrets)
    return masker


def unknown_dag(dag_id: str, known: list[str], broken_files: int) -> NotFoundError:
    where = "dags list-import-errors` shows files that did not load" if broken_files else "dags list` shows them all"
    return NotFoundError(f"There is no DAG {dag_id!r}. {suggestion(dag_id, known, f'`windward {where}.')}")


def pools_of(tx: Transaction, settings: Settings) -> dict[str, Pool]:
    """The default pool follows its setting until someone gives it a size of its own."""
    default = Pool(name=DEFAULT_POOL, slots=settings.core.default_pool_task_slot_count, description="Default pool")
    return {pool.name: pool for pool in (default, *records.fetch(tx, Pool))}
