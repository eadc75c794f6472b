"""Look up DAGs, graphs, runs and task instances by name, with helpful errors for unknown names."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime

import msgspec

from windward.engine.graph import Graph
from windward.engine.state import is_in_removed_iteration
from windward.model.dialects import Dialect
from windward.model.errors import ConflictError, NotFoundError, not_found, suggestion
from windward.model.i18n import Phrase
from windward.model.ids import MAX_ID_LENGTH
from windward.model.loops import Position
from windward.model.records import UNMAPPED, Attempt, Dag, DagFile, Pool, Run, TaskInstance, TaskKey, Wait
from windward.model.spec import DEFAULT_POOL
from windward.model.states import TaskState
from windward.model.waits import QuestionWait
from windward.secrets.masking import SharedMasker, secrets_of_environment
from windward.settings import Settings, environment_with_file
from windward.store import dags, runs, variables_and_connections
from windward.store.auth import list_tokens as list_tokens, list_users as list_users
from windward.store.cluster import (
    HEARTBEAT_TIMEOUT as HEARTBEAT_TIMEOUT,
    NodeStatus as NodeStatus,
    lease_holders as lease_holders,
    list_nodes as list_nodes,
)
from windward.store.dags import DagVersion as DagVersion, broken_files as broken_files, get_file as get_file
from windward.store.db import records
from windward.store.db.columns import among
from windward.store.db.database import StoreUnavailableError as StoreUnavailableError, Transaction
from windward.store.db.schema import dag_version
from windward.store.variables_and_connections import (
    connection_ids as connection_ids,
    variable_description as variable_description,
    variable_descriptions as variable_descriptions,
    variable_keys as variable_keys,
)

#: The limit on the cached graphs' total size as JSON. In memory they take several times as much.
MAX_CACHED_BYTES = 8 << 20
#: Added to each graph's size, for its indexes.
_BYTES_PER_GRAPH, _BYTES_PER_TASK = 1000, 100

#: Each graph with its size, by digest. The least recently used comes first.
_graph_cache: OrderedDict[str, tuple[Graph, int]] = OrderedDict()
_graph_cache_lock = threading.Lock()


def current_dags(tx: Transaction) -> list[Dag]:
    """Return the DAGs that a file still defines."""
    return [dag for dag in dags.list_dags(tx) if not dag.removed_at]


def get_dag(tx: Transaction, dag_id: str) -> Dag:
    """Return a DAG, even one whose file is gone. Raise if there is none."""
    if found := dags.get_dag(tx, dag_id):
        return found
    raise unknown_dag_error(dag_id, [dag.dag_id for dag in current_dags(tx)], len(dags.broken_files(tx)))


def check_defined(dag: Dag) -> None:
    """Raise if no file defines a DAG any more."""
    if dag.removed_at:
        raise ConflictError(
            Phrase("No file defines {dag} now, so none of its tasks can run. Put its file back first.", dag=dag.dag_id)
        )


def check_run_is_new(tx: Transaction, dag_id: str, run_id: str | None, date: datetime | None) -> None:
    """Raise if a DAG already has a run with this id or this logical date."""
    if run_id and runs.by_run_id(tx, dag_id, run_id):
        message = Phrase("DAG '{dag}' already has a run '{run}'. Give another run id or date.", dag=dag_id, run=run_id)
        raise ConflictError(message)
    if date and (other := runs.by_logical_date(tx, dag_id, date)):
        message = Phrase(
            "DAG '{dag}' already has a run for that logical date: {run}. Give another date.",
            dag=dag_id,
            run=other.run_id,
        )
        raise ConflictError(message)


def dag_file_path(tx: Transaction, dag_id: str) -> str | None:
    """Return the path of the file that defines a DAG, or None if no file does."""
    found = dags.get_dag(tx, dag_id)
    return found.path if found and not found.removed_at else None


def stored_files(tx: Transaction) -> dict[str, Dialect | None]:
    """Return the path of each known DAG file, with the dialect of its DAGs if it has any."""
    dialects = {dag.path: dag.spec.dialect for dag in current_dags(tx)}
    return {file.path: dialects.get(file.path) for file in records.fetch(tx, DagFile)}


def get_run(tx: Transaction, dag_id: str, run_id: str | None, date: datetime | None = None) -> Run:
    """Return the run with an id, or else with a logical date. With no id, return the DAG's latest run."""
    if run_id:
        run = runs.by_run_id(tx, dag_id, run_id) or (date and runs.by_logical_date(tx, dag_id, date))
        if run:
            return run
    get_dag(tx, dag_id)
    recent = runs.list_runs(tx, dag_id, limit=100)
    if not recent:
        raise NotFoundError(Phrase("DAG {dag!r} has no runs yet. `windward dags trigger` creates one.", dag=dag_id))
    if run_id is None:
        return recent[0]
    cause = Phrase("DAG {dag!r} has no run {run!r}.", dag=dag_id, run=run_id)
    latest = Phrase("Its latest is {run}.", run=recent[0].run_id)
    raise not_found(cause, run_id, [other.run_id for other in recent], latest)


def instances_with_attempts(tx: Transaction, run: Run) -> list[tuple[TaskInstance, list[Attempt]]]:
    """Return a run's task instances in the order of its graph, each with its attempts."""
    position = get_graph(tx, run.graph).position
    attempts = runs.attempts(tx, run.id)
    tasks = runs.task_instances(tx, run.id)
    tasks.sort(key=lambda task: (position.get(task.task_id, len(position)), task.map_index))
    return [(task, attempts.get(task.key, [])) for task in tasks]


def get_attempt(tx: Transaction, run: Run, task_id: str, map_index: int, try_number: int | None) -> Attempt:
    """Return a task instance's attempt by its try number. With no number, return the last one."""
    instance, attempts = get_instance(tx, run, task_id, map_index)
    if not attempts:
        reason = instance.reason or "it has no code to run"
        raise NotFoundError(f"Task {task_id!r} has not run in {run.run_id}, so it has no log: {reason}.")
    if found := [attempt for attempt in attempts if try_number in (None, attempt.try_number)]:
        return found[-1]
    last = attempts[-1].try_number
    raise NotFoundError(f"Task {task_id!r} has no try {try_number} in {run.run_id}. Its last is {last}.")


def get_instance(tx: Transaction, run: Run, task_id: str, map_index: int) -> tuple[TaskInstance, list[Attempt]]:
    """Return a task instance and its attempts. Raise if the run has no such instance.

    For a task in a loop, an index that names no iteration means the latest one.
    """
    instances, attempts = runs.task_instances(tx, run.id, task_id), runs.attempts(tx, run.id, task_id)
    for instance in (*instances, *replaced_instances(instances, attempts)):
        if instance.map_index == map_index:
            return instance, attempts.get(instance.key, [])
    current = [instance for instance in instances if not is_in_removed_iteration(instance)]
    if current and not Position.of(map_index).iteration:
        latest = Position.of(max(instance.map_index for instance in current)).iteration
        for instance in current:
            if Position.of(instance.map_index) == (latest, map_index):
                return instance, attempts.get(instance.key, [])
    known = [other.task_id for other in runs.task_instances(tx, run.id)]
    name = task_id + Position.of(max(map_index, UNMAPPED)).suffix
    fix = suggestion(task_id, known, "`windward tasks list` shows its tasks.")
    raise NotFoundError(f"Run {run.run_id} of DAG {run.dag_id!r} has no task {name!r}. {fix}")


def replaced_instances(
    instances: Iterable[TaskInstance], attempts: Mapping[TaskKey, list[Attempt]]
) -> list[TaskInstance]:
    """Return a `removed` placeholder for each task instance that has attempts but is no longer in `instances`.

    This happens when a task becomes mapped or unmapped: a re-run replaces its instances, and their attempts stay.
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


def open_questions(tx: Transaction) -> list[tuple[Run, Wait, QuestionWait]]:
    """Return the questions of the tasks that are awaiting input, oldest first, each with its run and its wait."""
    waits = runs.waits_in_state(tx, TaskState.AWAITING_INPUT)
    return [(runs.by_id(tx, wait.run), wait, wait.awaited) for wait in waits if isinstance(wait.awaited, QuestionWait)]


def question_id(wait: Wait) -> str:
    """Return a short id for a question, so that an answer to the task's earlier question can be rejected."""
    return wait.id[:8]


def check_question_is_current(answered_id: str | None, wait: Wait) -> None:
    """Raise if an answer names another question than the one that its task is asking now."""
    if answered_id is not None and answered_id != question_id(wait):
        raise ConflictError(
            Phrase(
                "The answer was rejected, since its question has been answered or asked again. "
                "Read what task {task} asks now, and answer that.",
                task=wait.task_id,
            )
        )


def versions_by_dag(tx: Transaction, dag_ids: Collection[str]) -> dict[str, list[DagVersion]]:
    """Return the code versions of each DAG, oldest first."""
    versions: dict[str, list[DagVersion]] = {dag_id: [] for dag_id in dag_ids}
    query = dag_version.select().where(among(dag_version.c.dag_id, dag_ids)).order_by(*dag_version.primary_key)
    for version in map(DagVersion._make, tx.execute(query)):
        versions[version.dag_id].append(version)
    return versions


def load_masker(tx: Transaction, settings: Settings, into: SharedMasker | None = None) -> SharedMasker:
    """Return a masker for the secrets of the environment and of all Variables and connections, or update `into`."""
    more_names = settings.core.sensitive_var_conn_names
    masker = into or SharedMasker(secrets_of_environment(environment_with_file(settings), more_names))
    for source, secrets in variables_and_connections.secrets_by_source(tx, more_names).items():
        masker.set_source(source, secrets)
    return masker


def unknown_dag_error(dag_id: str, known: list[str], broken_count: int) -> NotFoundError:
    """Return the error for an unknown DAG id, with a suggestion from the known ids."""
    hint = "`windward dags list` shows them all."
    if broken_count:
        hint = "`windward dags list-import-errors` shows files that did not load."
    return NotFoundError(f"There is no DAG {dag_id!r}. {suggestion(dag_id, known, hint)}")


def unknown_name_error(noun: str, name: str, known: Iterable[str]) -> NotFoundError:
    """Return the error for an unknown Variable, connection or pool, with a suggestion from the known names."""
    nouns = {"Variable": Phrase("Variable"), "connection": Phrase("connection"), "pool": Phrase("pool")}
    return not_found(Phrase("There is no {noun} {name!r}.", noun=nouns[noun], name=name[:MAX_ID_LENGTH]), name, known)


def get_pools(tx: Transaction, settings: Settings) -> dict[str, Pool]:
    """Return all pools by name. The default pool has the size in its setting until someone gives it its own."""
    default = Pool(name=DEFAULT_POOL, slots=settings.core.default_pool_task_slot_count, description="Default pool")
    return {pool.name: pool for pool in (default, *records.fetch(tx, Pool))}


def get_graph(tx: Transaction, digest: str) -> Graph:
    """Return a stored graph by its digest. A digest names the content, so a cached graph is never stale."""
    with _graph_cache_lock:
        if digest in _graph_cache:
            _graph_cache.move_to_end(digest)
            return _graph_cache[digest][0]
    graph = Graph(dags.get_graph(tx, digest))
    size = len(msgspec.json.encode(graph.spec)) + _BYTES_PER_GRAPH + _BYTES_PER_TASK * len(graph.tasks)
    with _graph_cache_lock:
        _graph_cache[digest] = graph, size
        total = sum(size for _, size in _graph_cache.values())
        while total > MAX_CACHED_BYTES and len(_graph_cache) > 1:
            _, (_, evicted_size) = _graph_cache.popitem(last=False)
            total -= evicted_size
    return graph
