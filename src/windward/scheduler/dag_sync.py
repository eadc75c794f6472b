"""Keeps the stored DAGs in step with their files."""

from windward.dag_processor import dialects
from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.model.reasons import AWAITS_CUT_OVER, Failure, StackFrame
from windward.model.records import Dag, DagFile
from windward.model.spec import DagSpec
from windward.protocol.jobs import ParsedDag, ParseResult, SerializedDag
from windward.scheduler import load_delays, runs
from windward.scheduler.assets import events, filters
from windward.scheduler.messages import DagChanged, FileParsed, FileRemoved, ImportFailed
from windward.scheduler.step import Role, Step
from windward.settings.schema import UNKNOWN_EXECUTOR
from windward.store import airflow_imports, dags

_KEPT = "kept from earlier loads: "


def on_file_parsed(step: Step, news: FileParsed) -> None:
    loaded, state = news.loaded, step.state
    step.loaded_at[loaded.path] = step.now
    failures = {each.dag_id: _take_in(step, each, news) for each in loaded.dags}
    error = loaded.error or next(filter(None, failures.values()), None)

    if not (file := state.files.get(loaded.path)):
        file = state.files[loaded.path] = DagFile(id=digest(loaded.path), path=loaded.path)
        step.changes.add(file)
    if error and error != file.error:
        step.actions.notices.append(ImportFailed(file))
    step.changes.update(file, error=error, findings=loaded.findings)
    if loaded.snapshot and loaded.dags:
        dags.put_snapshot(step.tx, loaded.snapshot, step.now)
        sources = list(loaded.snapshot.sources)
        step.changes.update(file, version=loaded.snapshot.version, sources=sources, libraries=loaded.libraries)
        step.changes.update(file, data_files=sorted(loaded.data_files))
        for dag_id in sorted(state.dags_in[loaded.path] & failures.keys()):
            if not failures[dag_id]:
                dags.record_version(step.flushed(), dag_id, loaded.snapshot.version, step.now)

    for dag in [state.dags[dag_id] for dag_id in sorted(state.dags_in[loaded.path])]:
        if failure := failures.get(dag.dag_id, error):
            # The last good graph stays in force, and its work waits for a file that loads.
            step.changes.update(dag, problem=dag.problem if dag.removed_at else _describe_failure(loaded, failure))
            load_delays.load_failed(step, dag)
        elif dag.dag_id not in failures:
            _remove(step, dag, f"{loaded.path} no longer defines the DAG")


def on_file_removed(step: Step, news: FileRemoved) -> None:
    if file := step.state.files.pop(news.path, None):
        step.changes.remove(file)
    step.loaded_at.pop(news.path, None)
    for dag_id in sorted(step.state.dags_in[news.path]):
        _remove(step, step.state.dags[dag_id], f"its file {news.path} is gone, or ignored")


def _describe_failure(loaded: ParseResult, failure: Failure) -> str:
    """Return why a DAG cannot run. All who see the DAG read this, so it omits an error that may be another DAG's."""
    sources = loaded.snapshot.sources.values() if loaded.snapshot else []
    if any(b"access_control" in source for source in sources):
        return f"its file does not load ({failure.kind})"
    return f"its file does not load ({failure})"


def _remove(step: Step, dag: Dag, why: str) -> None:
    load_delays.forget(step, dag)
    if not dag.removed_at:
        step.changes.update(dag, removed_at=step.now, problem=why)
        step.actions.notices.append(DagChanged(dag, "removed"))
        step.actions.loads |= step.state.claimants.pop(dag.dag_id, set())


def _take_in(step: Step, loaded: ParsedDag, news: FileParsed) -> Failure | None:
    path, dag = news.loaded.path, step.state.dags.get(loaded.dag_id)
    stored = None
    afresh = dialects.choose_dialect(news.loaded.marks, step.settings.core.dialect, None, news.neighbours)
    if dag and dag.dialect_reason and (afresh.dialect != dag.spec.dialect or afresh.ambiguous):
        stored = dialects.DialectChoice(dag.spec.dialect, _KEPT + dag.dialect_reason.removeprefix(_KEPT))
    choice = dialects.choose_dialect(news.loaded.marks, step.settings.core.dialect, stored, news.neighbours)
    reading = loaded.by_dialect[choice.dialect]
    if not isinstance(reading, SerializedDag):
        return reading[0]
    if dag and dag.path != path and not dag.removed_at and (loaded.borrowed or not dag.borrowed):
        step.state.claimants[dag.dag_id].add(path)
        return None if loaded.borrowed else _clash(dag, path, reading.spec.line)
    refusal = _unknown_executor(step, reading, path)
    if refusal:
        return refusal

    graph = dags.graph_digest(reading.graph)
    if not dag or dag.graph != graph or dag.problem or not _is_readable(step, graph):
        dags.put_graph(step.tx, graph, reading.graph)
    if dag:
        file = step.state.files.get(dag.path)
        load_delays.load_succeeded(step, dag, file.error if file else None, was_edited=news.noticed_at is not None)
        _revise(step, dag, reading, graph, choice, news)
    else:
        dag = _create(step, loaded, reading, graph, choice, news)
    step.changes.update(dag, borrowed=loaded.borrowed)
    step.tend(dag.dag_id)
    step.state.to_consult[dag.dag_id] = None  # A user's timetable may have changed its code, or its mind.
    return None


def _is_readable(step: Step, graph: str) -> bool:
    try:
        dags.get_graph(step.tx, graph)
    except WindwardError:
        return False
    return True


def _create(
    step: Step, loaded: ParsedDag, reading: SerializedDag, graph: str, choice: dialects.DialectChoice, news: FileParsed
) -> Dag:
    spec = reading.spec
    paused = (
        step.settings.core.dags_are_paused_at_creation if spec.paused_at_creation is None else spec.paused_at_creation
    )
    dag = Dag(
        dag_id=spec.dag_id, path=news.loaded.path, spec=spec, graph=graph, dialect_reason=choice.reason, paused=paused
    )
    dialect_doubt = _dialect_doubt(step, loaded, spec, choice)
    if dialect_doubt:
        dag.paused, dag.pause_reason = True, dialect_doubt
    elif not paused and airflow_imports.awaits_cut_over(step.tx):
        dag.paused, dag.pause_reason = True, AWAITS_CUT_OVER
    step.changes.add(dag)
    step.state.index(dag)
    runs.plan_next_run(step, dag)
    if spec.timing.assets:
        events.adopt_condition(step, dag, news.noticed_at)
    step.actions.notices.append(DagChanged(dag, "found"))
    return dag


def _dialect_doubt(step: Step, loaded: ParsedDag, spec: DagSpec, choice: dialects.DialectChoice) -> str | None:
    """Return why a new DAG must not run until someone has confirmed its dialect."""
    in_three = loaded.by_dialect.get(Dialect.THREE)
    if not isinstance(in_three, SerializedDag):
        return None
    fix = "Unpause it to accept 2; for 3, import DAG from airflow.sdk or set [core] dialect"
    if choice.ambiguous and dialects.changes_intervals(spec.timing, in_three.spec.timing):
        return f"its dates differ between Airflow 2 and 3, and nothing shows which it was written for. {fix}"
    omitted = choice.by_default and dialects.cause_of_extra_runs(spec.timing, in_three.spec.timing, step.now)
    if omitted:
        return (
            f"it has no {omitted}=, so Airflow 2 makes runs that Airflow 3 does not, and nothing shows which it was "
            f"written for. {fix}"
        )
    return None


def _unknown_executor(step: Step, reading: SerializedDag, path: str) -> Failure | None:
    """Return the import error for a task whose executor is not configured. A test runs every task itself."""
    if step.role is Role.TEST:
        return None
    for task in reading.graph.tasks:
        if task.executor and not step.settings.executors.named(task.executor):
            return Failure(
                UNKNOWN_EXECUTOR,
                f"Task {task.task_id!r} of DAG {reading.spec.dag_id!r} has executor={task.executor!r}, "
                f"but [core] executor is {step.settings.core.executor!r}",
                (StackFrame(path, reading.spec.line, "<module>", ""),),
                "Add it to that setting, or remove the argument.",
            )
    return None


def _revise(
    step: Step, dag: Dag, reading: SerializedDag, graph: str, choice: dialects.DialectChoice, news: FileParsed
) -> None:
    old, new, old_graph, had_problem = dag.spec, reading.spec, dag.graph, dag.problem
    moves_dates = old.dialect != new.dialect and dialects.changes_intervals(old.timing, new.timing)
    if moves_dates and dag.dialect_reason and not dag.paused:
        reason = f"it changed from Airflow {old.dialect} to {new.dialect}, which moves its dates. Check them first"
        step.changes.update(dag, paused=True, pause_reason=reason)
        step.actions.notices.append(DagChanged(dag, "paused"))
    elif had_problem:
        step.actions.notices.append(DagChanged(dag, "loads again"))
    step.state.unindex(dag)
    step.changes.update(
        dag, path=news.loaded.path, spec=new, graph=graph, dialect_reason=choice.reason, problem=None, removed_at=None
    )
    step.state.index(dag)
    if old.max_active_tasks != new.max_active_tasks:
        step.state.limits.update_all(lambda task: task.run.record.dag_id == dag.dag_id)
    if old.timing != new.timing or had_problem:
        runs.plan_next_run(step, dag)
    if any(getattr(old.timing, name) != getattr(new.timing, name) for name in ("assets", "mappers", "event_filters")):
        events.adopt_condition(step, dag, news.noticed_at)
    if had_problem or news.noticed_at:
        filters.examine_again(step, dag)
    if old_graph != graph:
        dags.delete_graph_if_unused(step.flushed(), old_graph)


def _clash(owner: Dag, path: str, line: int) -> Failure:
    return Failure(
        "DuplicateDagId",
        f"DAG id {owner.dag_id!r} in {path} is already used in {owner.path}, line {owner.spec.line}",
        (StackFrame(path, line, "<module>", ""),),
        "Rename one of the two.",
    )
