"""All that is wrong with a DAG: what its load found, and what shows only beside the other DAGs and the store."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from windward import timetables
from windward.model.access import Permission
from windward.model.assets import alias_key, expression_keys
from windward.model.errors import suggestion
from windward.model.findings import Finding, LintRule
from windward.model.records import Dag, Pool
from windward.model.schedules import Never
from windward.model.spec import DEFAULT_POOL, ExternalReference
from windward.queries import formatting, lookups, wait_for
from windward.settings import Settings, secrets_backend
from windward.store import assets, dags, variables_and_connections
from windward.store.db import records
from windward.store.db.database import Transaction

_WARNING = re.compile(r"line (\d+): (.*)", re.DOTALL)
#: For each kind of thing: the mistake, its command, and the start of a variable that can stand for it.
_SET_UP = {
    "pool": (LintRule.MISSING_POOL, "pools set {} SLOTS", None),
    "connection": (LintRule.MISSING_CONNECTION, "connections add {} --conn-uri URI", "AIRFLOW_CONN_"),
    "Variable": (LintRule.MISSING_VARIABLE, "variables set {} VALUE", "AIRFLOW_VAR_"),
}
_SILENCED = re.compile(r"#.*\bwindward: ignore\b")


class CrossDagLinter:
    def __init__(
        self,
        tx: Transaction,
        settings: Settings,
        *,
        sees_all: bool = True,
        may: Callable[[Permission, Dag | None], bool] = lambda *_: True,
    ) -> None:
        """Unless it `sees_all` of the folder, it misses no DAG and no producer. `may` is what its reader may see."""
        self._tx, self._settings, self._sees_all, self._may = tx, settings, sees_all, may

    def of_dag(self, dag: Dag) -> Iterator[Finding]:
        yield from dag.spec.findings
        for found in filter(None, map(_WARNING.fullmatch, dag.spec.warnings)):
            yield Finding(dag.path, int(found[1]), LintRule.NO_EFFECT, found[2])
        for each in dag.spec.references:
            if each.kind in _SET_UP:
                yield from self._unless_set_up(each)
            elif each.kind in ("watches", "triggers"):
                yield from self._of_tie(dag, each)
        if self._sees_all:
            yield from self._unproduced(dag)

    def _unless_set_up(self, wanted: ExternalReference) -> Iterator[Finding]:
        mistake, command, prefix = _SET_UP[wanted.kind]
        stored = self._stored[wanted.kind]
        is_outside = prefix and (self._has_backend or prefix + wanted.name.upper() in os.environ)
        if wanted.name not in stored and not is_outside:
            fix = f"Create it with `windward {command.format(shlex.quote(wanted.name))}`."
            near = suggestion(wanted.name, stored if self._may(Permission.OPERATE, None) else ())
            message = " ".join(filter(None, [f"There is no {wanted.kind} {wanted.name!r}.", near, fix]))
            yield Finding(wanted.path, wanted.line, mistake, message)

    def _of_tie(self, dag: Dag, tie: ExternalReference) -> Iterator[Finding]:
        def found(mistake: LintRule, problem: str, is_error: bool = False) -> Finding:
            return Finding(tie.path, tie.line, mistake, f"Task {tie.task_id!r} {problem}".strip(), is_error)

        if not (other := self._dags.get(tie.name)):
            if self._sees_all:
                verb = "waits for" if tie.kind == "watches" else tie.kind
                visible = [name for name, each in self._dags.items() if self._may(Permission.READ, each)]
                fix = suggestion(tie.name, visible, self._broken)
                yield found(LintRule.UNKNOWN_DAG, f"{verb} DAG {tie.name!r}, which does not exist. {fix}")
            return
        if not self._may(Permission.READ, other):
            return
        graph = dags.get_graph(self._tx, other.graph) if tie.targets else None
        known = {*(each.task_id for each in graph.tasks), *(each.group_id for each in graph.groups)} if graph else set()
        for name in (each for each in tie.targets if each not in known and "{" not in each):
            problem = f"waits for {name!r}, which DAG {tie.name!r} does not have. {suggestion(name, known)}"
            yield found(LintRule.SENSOR_NEVER_MET, problem, is_error=True)
        if tie.kind != "watches" or tie.delta is None or not timetables.is_periodic(dag.spec.timing.schedule):
            return
        timing, is_triggered = other.spec.timing, tie.name in self._triggered
        if not is_triggered and (better := wait_for.schedule_mismatch(dag, other, tie.delta)):
            problem = f"never lines up with DAG {tie.name!r} ({formatting.schedule(timing)}): {better}."
            yield found(LintRule.SENSOR_NEVER_MET, problem, is_error=True)
        elif isinstance(timing.schedule, Never) and not is_triggered and self._sees_all:
            problem = f"waits for a run of {tie.name!r} with a fixed date, but that DAG has no schedule by time."
            yield found(LintRule.SENSOR_NEVER_MET, f"{problem} Use an asset, or execution_date_fn.")

    def _unproduced(self, dag: Dag) -> Iterator[Finding]:
        for key in dict.fromkeys(expression_keys(dag.spec.timing.assets)):
            # Any asset can be emitted through an alias, and any by the API, as its past events would show.
            through_alias = not key.startswith(alias_key("")) and self._has_aliases
            if key not in self._produced and not through_alias and not assets.latest_events(self._tx, key, 1):
                name = key.partition(":")[2]
                visible = [other for other in self._dags.values() if self._may(Permission.READ, other)]
                known = {each.partition(":")[2] for each in _produced_by(visible) if self._may(Permission.BROWSE, None)}
                fix = suggestion(name, known, self._broken or "Give it to a task as an outlet.")
                yield Finding(dag.path, dag.spec.line, LintRule.NO_PRODUCER, f"No task updates {name}. {fix}")

    @cached_property
    def _dags(self) -> dict[str, Dag]:
        return {each.dag_id: each for each in lookups.current_dags(self._tx)}

    @cached_property
    def _mentions(self) -> list[ExternalReference]:
        return [each for dag in self._dags.values() for each in dag.spec.references]

    @cached_property
    def _triggered(self) -> set[str]:
        return {each.name for each in self._mentions if each.kind == "triggers"}

    @cached_property
    def _has_aliases(self) -> bool:
        return any(each.kind == "alias" for each in self._mentions)

    @cached_property
    def _produced(self) -> set[str]:
        return _produced_by(self._dags.values())

    @cached_property
    def _stored(self) -> dict[str, set[str]]:
        return {
            "pool": {DEFAULT_POOL, *(each.name for each in records.fetch(self._tx, Pool, records.select(Pool)))},
            "connection": set(variables_and_connections.connection_ids(self._tx)),
            "Variable": set(variables_and_connections.variable_keys(self._tx)),
        }

    @cached_property
    def _has_backend(self) -> bool:
        return bool(secrets_backend(self._settings))

    @cached_property
    def _broken(self) -> str:
        return "It may be in a file that does not load." if dags.broken_files(self._tx) else ""


def _produced_by(producers: Iterable[Dag]) -> set[str]:
    """Return the keys of the assets and aliases that these DAGs update."""
    specs = [dag.spec for dag in producers]
    written = [use.asset for spec in specs for use in spec.assets if use.role == "outlet"]
    watched = [watcher.asset for spec in specs for watcher in spec.watchers]
    aliases = {alias_key(mention.name) for spec in specs for mention in spec.references if mention.kind == "alias"}
    return {key for asset in (*written, *watched) for key in asset.keys} | aliases


def is_silenced(line: str) -> bool:
    return bool(_SILENCED.search(line))
