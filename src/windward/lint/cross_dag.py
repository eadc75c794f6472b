"""Lint rules that need the store: missing pools, Variables, connections, DAGs and asset producers."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from windward import timetables
from windward.model.access import Permission
from windward.model.assets import alias_key, expression_keys
from windward.model.errors import suggestion
from windward.model.reasons import Finding, LintRule
from windward.model.records import Dag, Pool
from windward.model.schedules import Never
from windward.model.spec import DEFAULT_POOL, ExternalReference
from windward.queries import formatting, lookups, wait_for
from windward.settings import Settings, secrets_backend
from windward.store import assets, dags, variables_and_connections
from windward.store.db import records
from windward.store.db.database import Transaction

_WARNING = re.compile(r"line (\d+): (.*)", re.DOTALL)
#: For each kind of stored object: its lint rule, the command that creates one, and its environment prefix.
_STORED_KINDS = {
    "pool": (LintRule.MISSING_POOL, "pools set {} SLOTS", None),
    "connection": (LintRule.MISSING_CONNECTION, "connections add {} --conn-uri URI", "AIRFLOW_CONN_"),
    "Variable": (LintRule.MISSING_VARIABLE, "variables set {} VALUE", "AIRFLOW_VAR_"),
}
_SILENCED = re.compile(r"#.*\bwindward: ignore\b")


class CrossDagLinter:
    """Lints DAGs against the other DAGs and the store, and adds the findings from their parse."""

    def __init__(
        self,
        tx: Transaction,
        settings: Settings,
        *,
        sees_all: bool = True,
        may: Callable[[Permission, Dag | None], bool] = lambda *_: True,
    ) -> None:
        """Without `sees_all` of the DAG folder, no DAG or producer is reported missing. `may` is the user's access."""
        self._tx, self._settings, self._sees_all, self._may = tx, settings, sees_all, may

    def of_dag(self, dag: Dag) -> Iterator[Finding]:
        """Yield all findings about a DAG."""
        yield from dag.spec.findings
        for found in filter(None, map(_WARNING.fullmatch, dag.spec.warnings)):
            yield Finding(dag.path, int(found[1]), LintRule.NO_EFFECT, found[2])
        for reference in dag.spec.references:
            if reference.kind in _STORED_KINDS:
                yield from self._missing_object(reference)
            elif reference.kind in ("watches", "triggers"):
                yield from self._dag_reference_findings(dag, reference)
        if self._sees_all:
            yield from self._assets_without_producer(dag)

    def _missing_object(self, reference: ExternalReference) -> Iterator[Finding]:
        rule, command, prefix = _STORED_KINDS[reference.kind]
        stored = self._stored[reference.kind]
        is_external = prefix and (self._has_backend or prefix + reference.name.upper() in os.environ)
        if reference.name not in stored and not is_external:
            fix = f"Create it with `windward {command.format(shlex.quote(reference.name))}`."
            similar = suggestion(reference.name, stored if self._may(Permission.OPERATE, None) else ())
            message = " ".join(filter(None, [f"There is no {reference.kind} {reference.name!r}.", similar, fix]))
            yield Finding(reference.path, reference.line, rule, message)

    def _dag_reference_findings(self, dag: Dag, reference: ExternalReference) -> Iterator[Finding]:
        """Yield findings about a task that triggers or waits for another DAG."""

        def finding(rule: LintRule, problem: str, is_error: bool = False) -> Finding:
            message = f"Task {reference.task_id!r} {problem}".strip()
            return Finding(reference.path, reference.line, rule, message, is_error)

        other = self._dags.get(reference.name)
        if not other:
            if self._sees_all:
                verb = "waits for" if reference.kind == "watches" else reference.kind
                visible = [candidate.dag_id for candidate in self._visible_dags()]
                fix = suggestion(reference.name, visible, self._broken_file_hint)
                yield finding(LintRule.UNKNOWN_DAG, f"{verb} DAG {reference.name!r}, which does not exist. {fix}")
            return
        if not self._may(Permission.READ, other):
            return
        known = self._task_and_group_ids(other) if reference.targets else set()
        for name in reference.targets:
            if name not in known and "{" not in name:
                problem = f"waits for {name!r}, which DAG {reference.name!r} does not have. {suggestion(name, known)}"
                yield finding(LintRule.SENSOR_NEVER_MET, problem, is_error=True)
        is_periodic = timetables.is_periodic(dag.spec.timing.schedule)
        if reference.kind != "watches" or reference.delta is None or not is_periodic:
            return
        timing, is_triggered = other.spec.timing, reference.name in self._triggered
        if not is_triggered and (mismatch := wait_for.schedule_mismatch(dag, other, reference.delta)):
            problem = f"never lines up with DAG {reference.name!r} ({formatting.schedule(timing)}): {mismatch}."
            yield finding(LintRule.SENSOR_NEVER_MET, problem, is_error=True)
        elif isinstance(timing.schedule, Never) and not is_triggered and self._sees_all:
            problem = f"waits for a run of {reference.name!r} with a fixed date, but that DAG has no schedule by time."
            yield finding(LintRule.SENSOR_NEVER_MET, f"{problem} Use an asset, or execution_date_fn.")

    def _assets_without_producer(self, dag: Dag) -> Iterator[Finding]:
        for key in dict.fromkeys(expression_keys(dag.spec.timing.assets)):
            # Any asset can be emitted through an alias, and any by the API, as its past events would show.
            through_alias = not key.startswith(alias_key("")) and self._has_aliases
            if key not in self._produced and not through_alias and not assets.latest_events(self._tx, key, 1):
                name = key.partition(":")[2]
                visible = _asset_keys_produced_by(self._visible_dags()) if self._may(Permission.BROWSE, None) else ()
                known = {produced.partition(":")[2] for produced in visible}
                fix = suggestion(name, known, self._broken_file_hint or "Give it to a task as an outlet.")
                yield Finding(dag.path, dag.spec.line, LintRule.NO_PRODUCER, f"No task updates {name}. {fix}")

    def _visible_dags(self) -> list[Dag]:
        return [dag for dag in self._dags.values() if self._may(Permission.READ, dag)]

    def _task_and_group_ids(self, dag: Dag) -> set[str]:
        graph = dags.get_graph(self._tx, dag.graph)
        return {task.task_id for task in graph.tasks} | {group.group_id for group in graph.groups}

    @cached_property
    def _dags(self) -> dict[str, Dag]:
        return {dag.dag_id: dag for dag in lookups.current_dags(self._tx)}

    @cached_property
    def _references(self) -> list[ExternalReference]:
        return [reference for dag in self._dags.values() for reference in dag.spec.references]

    @cached_property
    def _triggered(self) -> set[str]:
        return {reference.name for reference in self._references if reference.kind == "triggers"}

    @cached_property
    def _has_aliases(self) -> bool:
        return any(reference.kind == "alias" for reference in self._references)

    @cached_property
    def _produced(self) -> set[str]:
        return _asset_keys_produced_by(self._dags.values())

    @cached_property
    def _stored(self) -> dict[str, set[str]]:
        return {
            "pool": {DEFAULT_POOL, *(pool.name for pool in records.fetch(self._tx, Pool, records.select(Pool)))},
            "connection": set(variables_and_connections.connection_ids(self._tx)),
            "Variable": set(variables_and_connections.variable_keys(self._tx)),
        }

    @cached_property
    def _has_backend(self) -> bool:
        return bool(secrets_backend(self._settings))

    @cached_property
    def _broken_file_hint(self) -> str:
        return "It may be in a file that does not load." if dags.broken_files(self._tx) else ""


def _asset_keys_produced_by(producers: Iterable[Dag]) -> set[str]:
    specs = [dag.spec for dag in producers]
    written = [use.asset for spec in specs for use in spec.assets if use.role == "outlet"]
    watched = [watcher.asset for spec in specs for watcher in spec.watchers]
    aliases = [reference.name for spec in specs for reference in spec.references if reference.kind == "alias"]
    return {key for asset in (*written, *watched) for key in asset.keys} | set(map(alias_key, aliases))


def is_silenced(line: str) -> bool:
    """Return whether a source line has a `# windward: ignore` comment."""
    return bool(_SILENCED.search(line))
