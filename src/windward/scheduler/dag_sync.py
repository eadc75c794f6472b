"""Stores the results of the DAG processor: it creates, updates and removes DAGs to match their files."""

from windward.dag_processor import dialects
from windward.dag_processor.dialects import DialectChoice
from windward.engine import run_creation
from windward.model.dialects import Dialect
from windward.model.events import ParseFailed
from windward.model.ids import digest
from windward.model.reasons import AWAITS_CUT_OVER, Failure, StackFrame
from windward.model.records import Dag, DagFile
from windward.model.spec import DagSpec
from windward.protocol.jobs import ParsedDag, ParseResult, SerializedDag
from windward.scheduler import event_stream, mutations, runs
from windward.scheduler.assets import events, filters
from windward.scheduler.messages import DagChanged, FileParsed, FileRemoved, ImportFailed
from windward.scheduler.step import Step
from windward.settings.schema import UNKNOWN_EXECUTOR
from windward.store import airflow_imports, dags
from windward.worker.supervisor.supervisor import IMPORT_TIMEOUT

_KEPT_PREFIX = "kept from earlier loads: "


def on_file_parsed(step: Step, message: FileParsed) -> None:
    """Store a file's DAGs and its import error, and remove the DAGs that it no longer defines."""
    result = message.result
    step.parsed_at[result.path] = step.now
    known = [step.state.dags[parsed.dag_id] for parsed in result.dags if parsed.dag_id in step.state.dags]
    old_graphs = {dag.graph for dag in known}
    stored_graphs = dags.readable_graphs(step.unflushed_tx, old_graphs) if known else set()
    step.add_work(statements=len(result.dags))
    failures = {parsed.dag_id: _sync_dag(step, parsed, message, stored_graphs) for parsed in result.dags}
    if replaced := old_graphs - {dag.graph for dag in known}:
        dags.delete_graphs_if_unused(step.tx, replaced)
    error = result.error or next(filter(None, failures.values()), None)
    _sync_file(step, result, error)
    defined = []
    for dag_id in sorted(step.state.dag_index.by_path[result.path]):
        dag = step.state.dags[dag_id]
        if failure := failures.get(dag_id, error):
            # The last good graph is kept, and its tasks wait until the file parses again.
            if not dag.removed_at:
                step.changes.update(dag, problem=_describe_failure(result, failure))
                run_creation.begin_parse_delay(step.effects, dag)
        elif dag_id not in failures:
            _remove_dag(step, dag, f"{result.path} no longer defines the DAG")
        else:
            defined.append(dag_id)
    if defined and result.snapshot:
        dags.record_version(step.tx, defined, result.snapshot.version, step.now)


def on_file_removed(step: Step, message: FileRemoved) -> None:
    """Remove a file and its DAGs. Their history is kept."""
    if file := step.state.files.pop(message.path, None):
        step.changes.remove(file)
    step.parsed_at.pop(message.path, None)
    for dag_id in sorted(step.state.dag_index.by_path[message.path]):
        _remove_dag(step, step.state.dags[dag_id], f"its file {message.path} is gone, or ignored")


def _sync_file(step: Step, result: ParseResult, error: Failure | None) -> None:
    file = step.state.files.get(result.path)
    if not file:
        file = step.state.files[result.path] = DagFile(id=digest(result.path), path=result.path)
        step.changes.add(file)
    if error:
        event_stream.append(step, ParseFailed(path=file.path, failure=error, is_new=not file.error))
    if error and error != file.error:
        step.actions.notices.append(ImportFailed(file))
    step.changes.update(file, error=error, findings=result.findings)
    if result.snapshot and result.dags:
        dags.put_snapshot(step.unflushed_tx, result.snapshot, step.now)
        step.changes.update(
            file,
            version=result.snapshot.version,
            sources=list(result.snapshot.sources),
            libraries=result.libraries,
            data_files=sorted(result.data_files),
        )


def _sync_dag(step: Step, parsed: ParsedDag, message: FileParsed, stored_graphs: set[str]) -> Failure | None:
    """Create or update one DAG, or return the import error that prevents it. Add its graph to `stored_graphs`."""
    path, dag = message.result.path, step.state.dags.get(parsed.dag_id)
    choice = _choose_dialect(step, dag, message)
    serialized = parsed.by_dialect[choice.dialect]
    if not isinstance(serialized, SerializedDag):
        return serialized[0]
    # A file that defines a DAG takes it over from a file that only imports it.
    takes_over = dag and dag.imported_from_module and not parsed.imported_from_module
    if dag and dag.path != path and not dag.removed_at and not takes_over:
        step.state.dag_index.duplicate_files[dag.dag_id].add(path)
        return None if parsed.imported_from_module else _duplicate_id_error(dag, path, serialized.spec.line)
    if failure := _unknown_executor_error(step, serialized, path):
        return failure

    event_stream.dag_declared(step, serialized.spec)
    graph = dags.graph_digest(serialized.graph)
    if graph not in stored_graphs or (dag and dag.problem):
        dags.put_graph(step.unflushed_tx, graph, serialized.graph)
        stored_graphs.add(graph)
    if dag:
        _update_dag(step, dag, serialized.spec, graph, choice, message)
    else:
        dag = _create_dag(step, parsed, serialized.spec, graph, choice, message)
    step.changes.update(dag, imported_from_module=parsed.imported_from_module)
    step.state.dag_index.task_libraries[dag.dag_id] = parsed.task_libraries
    step.mark_dirty(dag.dag_id)
    step.evaluate_timetable(dag.dag_id)  # A custom timetable's code or inputs may have changed.
    return None


def _choose_dialect(step: Step, dag: Dag | None, message: FileParsed) -> DialectChoice:
    """Choose a DAG's dialect. Where its file does not show one, a stored DAG keeps the dialect that it has."""
    evidence, setting = message.result.evidence, step.settings.core.dialect
    choice = dialects.choose_dialect(evidence, setting, None, message.folder_dialects)
    if dag and dag.dialect_reason and (choice.dialect != dag.spec.dialect or choice.ambiguous):
        stored = DialectChoice(dag.spec.dialect, _KEPT_PREFIX + dag.dialect_reason.removeprefix(_KEPT_PREFIX))
        return dialects.choose_dialect(evidence, setting, stored, message.folder_dialects)
    return choice


def _create_dag(
    step: Step, parsed: ParsedDag, spec: DagSpec, graph: str, choice: DialectChoice, message: FileParsed
) -> Dag:
    paused = spec.paused_at_creation
    if paused is None:
        paused = step.settings.core.dags_are_paused_at_creation
    pause_reason = _dialect_pause_reason(step, parsed, spec, choice)
    if not pause_reason and not paused and airflow_imports.awaits_cut_over(step.unflushed_tx):
        pause_reason = AWAITS_CUT_OVER
    if spec.parent and (parent := step.state.dags.get(spec.parent.dag_id)):
        paused, pause_reason = parent.paused, None
    dag = Dag(
        dag_id=spec.dag_id,
        path=message.result.path,
        spec=spec,
        graph=graph,
        dialect_reason=choice.reason,
        paused=paused or pause_reason is not None,
        pause_reason=pause_reason,
    )
    step.changes.add(dag)
    step.state.dags[dag.dag_id] = dag
    step.state.dag_index.add(dag)
    runs.plan_next_run(step, dag)
    if spec.timing.assets:
        events.on_condition_changed(step, dag, message.noticed_at)
    step.actions.notices.append(DagChanged(dag, "found"))
    return dag


def _update_dag(step: Step, dag: Dag, spec: DagSpec, graph: str, choice: DialectChoice, message: FileParsed) -> None:
    old, had_problem = dag.spec, dag.problem
    # A file counts as broken only if it took an edit to fix it. A timeout or a transient error is just a delay.
    file = step.state.files.get(dag.path)
    was_broken = bool(message.noticed_at and file and file.error and file.error.kind != IMPORT_TIMEOUT)
    moves_dates = old.dialect != spec.dialect and dialects.changes_intervals(old.timing, spec.timing)
    if moves_dates and dag.dialect_reason and not dag.paused:
        reason = f"it changed from Airflow {old.dialect} to {spec.dialect}, which moves its dates. Check them first"
        step.changes.update(dag, paused=True, pause_reason=reason)
        step.actions.notices.append(DagChanged(dag, "paused"))
    elif had_problem:
        step.actions.notices.append(DagChanged(dag, "loads again"))
    step.state.dag_index.remove(dag)
    step.changes.update(dag, path=message.result.path, spec=spec, graph=graph, dialect_reason=choice.reason)
    step.changes.update(dag, problem=None, removed_at=None)
    step.state.dag_index.add(dag)
    step.state.watchers.is_stale = True
    run_creation.end_parse_delay(step.effects, dag, was_broken=was_broken)
    if old.max_active_tasks != spec.max_active_tasks:
        step.state.limits.update_all(lambda task: task.run.record.dag_id == dag.dag_id)
    if old.timing.catchup != spec.timing.catchup:  # That decides whether a manual run can be a previous run.
        step.recheck_depends_on_past(dag.dag_id)
    if old.timing != spec.timing or had_problem:
        runs.plan_next_run(step, dag)
    if any(getattr(old.timing, name) != getattr(spec.timing, name) for name in ("assets", "mappers", "event_filters")):
        events.on_condition_changed(step, dag, message.noticed_at)
    if had_problem:
        mutations.on_dag_fixed(step, dag.dag_id)
    if had_problem or message.noticed_at:
        filters.retry_all(step, dag)


def _remove_dag(step: Step, dag: Dag, cause: str) -> None:
    if not dag.removed_at:
        step.changes.update(dag, removed_at=step.now, problem=cause, parse_delay=None)
        step.actions.notices.append(DagChanged(dag, "removed"))
        step.actions.files_to_parse |= step.state.dag_index.duplicate_files.pop(dag.dag_id, set())


def _dialect_pause_reason(step: Step, parsed: ParsedDag, spec: DagSpec, choice: DialectChoice) -> str | None:
    """Return why a new DAG must not run until a user has confirmed its dialect."""
    as_airflow_3 = parsed.by_dialect.get(Dialect.THREE)
    if not isinstance(as_airflow_3, SerializedDag):
        return None
    fix = "Unpause it to run it as Airflow 2. For Airflow 3, import DAG from airflow.sdk or set [core] dialect"
    if choice.ambiguous and dialects.changes_intervals(spec.timing, as_airflow_3.spec.timing):
        return f"its dates differ between Airflow 2 and 3, and nothing shows which it was written for. {fix}"
    omitted = choice.by_default and dialects.cause_of_extra_runs(spec.timing, as_airflow_3.spec.timing, step.now)
    if omitted:
        return (
            f"it has no {omitted}=, so Airflow 2 makes runs that Airflow 3 does not, and nothing shows which it was "
            f"written for. {fix}"
        )
    return None


def _describe_failure(result: ParseResult, failure: Failure) -> str:
    """Return why a DAG's file does not load. With `access_control` in its code, give only the kind of error."""
    sources = result.snapshot.sources.values() if result.snapshot else []
    is_restricted = any(b"access_control" in source for source in sources)
    return f"its file does not load ({failure.kind if is_restricted else failure})"


def _unknown_executor_error(step: Step, serialized: SerializedDag, path: str) -> Failure | None:
    """Return the import error for a task whose executor is not configured."""
    if not step.mode.checks_deployment:
        return None
    for task in serialized.graph.tasks:
        if task.executor and not step.settings.executors.named(task.executor):
            return Failure(
                UNKNOWN_EXECUTOR,
                f"Task {task.task_id!r} of DAG {serialized.spec.dag_id!r} has executor={task.executor!r}, "
                f"but [core] executor is {step.settings.core.executor!r}",
                (StackFrame(path, serialized.spec.line, "<module>", ""),),
                "Add it to that setting, or remove the argument.",
            )
    return None


def _duplicate_id_error(existing: Dag, path: str, line: int) -> Failure:
    return Failure(
        "DuplicateDagId",
        f"DAG id {existing.dag_id!r} in {path} is already used in {existing.path}, line {existing.spec.line}",
        (StackFrame(path, line, "<module>", ""),),
        "Rename one of the two.",
    )
