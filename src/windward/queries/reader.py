"""Read the store on behalf of one user. All reads of the REST API and the web UI start here."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from functools import cached_property

from msgspec.structs import replace

from windward.engine.graph import Graph
from windward.model.access import DAG_PERMISSIONS, Permission, User, lowest_role_with
from windward.model.assets import uri_key
from windward.model.errors import ForbiddenError, NotFoundError, suggestion
from windward.model.i18n import Phrase
from windward.model.ids import MAX_ID_LENGTH, numeric_id
from windward.model.plans import Plan, Selection
from windward.model.plugins import MenuLink
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import AssetCursor, AssetEvent, Backfill, Dag, Plugin, Pool, Run, TaskKey
from windward.protocol.task_api import XComRow
from windward.queries import assets, lookups, plans, pool_usage, runs, visibility, why
from windward.queries.assets import DeclaredAsset
from windward.queries.formatting import mask_text
from windward.queries.runs import ChangePosition
from windward.queries.why import Cause
from windward.secrets.masking import Masker
from windward.settings import Settings
from windward.store import backfills, dags, xcoms
from windward.store.assets import queued_events
from windward.store.dags import DagVersion
from windward.store.db import records
from windward.store.db.database import Store, Transaction

#: The start of `triggered_by` in a run that a task triggered.
_TASK_PREFIX = "task "


class Reader:
    """One user's consistent view of the store, with permission checks and a cache of what it has read."""

    def __init__(self, store: Store, settings: Settings, masker: Masker, user: User) -> None:
        self.settings, self.masker, self.user = settings, masker, user
        self.now = datetime.now(UTC)
        self._store = store
        self._exit_stack = contextlib.ExitStack()
        self._dags: dict[str, Dag | None] = {}
        self._versions: dict[str, list[DagVersion]] = {}

    @cached_property
    def tx(self) -> Transaction:
        """A read transaction that returns only the rows which the user may see."""
        tx = self._exit_stack.enter_context(self._store.read())
        visibility.restrict(tx, self.user)
        return tx

    def close(self, error: BaseException | None = None) -> None:
        """End the transaction and empty the cache, so that the next read sees newer data.

        If `error` came from the database, this raises the store's own error for it.
        """
        for name in ("tx", "_all_dags", "failing_cursors", "broken_paths", "pending_asset_keys", "partition_counts"):
            vars(self).pop(name, None)
        self._dags.clear()
        self._versions.clear()
        if error:
            self._exit_stack.__exit__(type(error), error, error.__traceback__)
        else:
            self._exit_stack.close()

    def may(self, permission: Permission, dag: Dag | None = None) -> bool:
        """Return whether the user has a permission, on one DAG or else in general."""
        return self.user.may(permission, dag.spec.access_control if dag else None)

    def require(self, permission: Permission, dag: Dag | None = None) -> None:
        """Raise `ForbiddenError` unless the user has a permission."""
        if self.may(permission, dag):
            return
        if dag and dag.spec.access_control and permission in DAG_PERMISSIONS.values():
            fix = Phrase("The access_control of DAG '{dag}' grants that to none of your roles.", dag=dag.dag_id)
        else:
            fix = Phrase("That requires the role {role}.", role=lowest_role_with(permission))
        raise ForbiddenError(Phrase("You may not {act}. {fix}", act=Phrase(permission), fix=fix))

    def dag(self, dag_id: str, permission: Permission = Permission.READ) -> Dag:
        """Return a DAG. Raise if it is unknown or hidden, or if the user lacks the permission on it."""
        dag = self.find_dag(dag_id)
        if dag is None:
            fix = suggestion(dag_id, [other.dag_id for other in self.current_dags()])
            # A hidden DAG looks like an unknown one. As in Airflow, the status depends only on the user's roles.
            error = NotFoundError if self.may(permission) else ForbiddenError
            raise error(f"There is no DAG {dag_id[:MAX_ID_LENGTH]!r}. {fix}".strip())
        self.require(permission, dag)
        return dag

    def find_dag(self, dag_id: str) -> Dag | None:
        """Return a DAG, or None if it is unknown or hidden."""
        if dag_id not in self._dags:
            self._dags[dag_id] = dags.get_dag(self.tx, dag_id)
        return self._dags[dag_id]

    def dags(self, permission: Permission = Permission.READ) -> list[Dag]:
        """Return the DAGs on which the user has a permission, including those whose file is gone."""
        return [dag for dag in self._all_dags if self.may(permission, dag)]

    def current_dags(self, permission: Permission = Permission.READ) -> list[Dag]:
        """Return the DAGs on which the user has a permission, and which a file still defines."""
        return [dag for dag in self.dags(permission) if not dag.removed_at]

    def hidden_dags(self) -> dict[str, Dag]:
        """Return the DAGs that the user may not see, by id. Use them only to leave things out."""
        return visibility.hidden_dags(self.tx)

    def display_name(self, dag_id: str) -> str:
        """Return a DAG's display name, or else its id."""
        dag = self.find_dag(dag_id)
        return (dag and dag.spec.display_name) or dag_id

    def graph(self, owner: Dag | Run) -> Graph:
        """Return a DAG's latest graph, or the graph that a run uses."""
        return lookups.get_graph(self.tx, owner.graph)

    def versions(self, dag_id: str) -> list[DagVersion]:
        """Return a DAG's code versions, oldest first."""
        self.preload([dag_id])
        return self._versions[dag_id]

    def preload(self, dag_ids: Collection[str]) -> None:
        """Read many DAGs and their versions at once, so that a list needs no query for each of them."""
        if missing := set(dag_ids) - self._dags.keys():
            self._dags |= dict.fromkeys(missing) | {dag.dag_id: dag for dag in dags.list_dags(self.tx, missing)}
        if missing := set(dag_ids) - self._versions.keys():
            self._versions |= lookups.versions_by_dag(self.tx, missing)

    @cached_property
    def broken_paths(self) -> set[str]:
        """The paths of all files with an import error. Hidden ones are included, so never show these."""
        with visibility.unrestricted(self.tx):
            return {file.path for file in dags.broken_files(self.tx)}

    def run(self, dag_id: str, run_id: str) -> Run:
        """Return a run, or raise if there is none."""
        return lookups.get_run(self.tx, self.dag(dag_id).dag_id, run_id)

    def backfill(self, backfill_id: int, permission: Permission = Permission.READ) -> Backfill:
        """Return a backfill. Raise if there is none, or if the user lacks the permission on its DAG."""
        backfill = backfills.by_id(self.tx, backfill_id)
        if backfill is None:
            raise NotFoundError(f"There is no backfill {backfill_id}.")
        self.dag(backfill.dag_id, permission)
        return backfill

    def xcom(self, task: TaskKey, key: str) -> XComRow | None:
        """Return an XCom as it is stored. Mask it before it is shown."""
        return xcoms.get(self.tx, task, key)

    def xcom_head(self, task: TaskKey, key: str, length: int) -> bytes | None:
        """Return the first bytes of an XCom's value, or None if it is encrypted."""
        return xcoms.head(self.tx, task, key, length)

    def menu_links(self) -> list[MenuLink]:
        """Return the menu links of all plugins, by category and name."""
        reports = [plugin.report for plugin in records.fetch(self.tx, Plugin) if plugin.report]
        found = {link for report in reports for plugin in report.plugins for link in plugin.menu_links}
        return sorted(found, key=lambda link: (link.category, link.name, link.url))

    def pools(self) -> dict[str, Pool]:
        """Return all pools by name."""
        return lookups.get_pools(self.tx, self.settings)

    def usage_by_pool(self) -> dict[str, pool_usage.PoolUsage]:
        """Return the usage of each pool by the DAGs that the user may see."""
        return pool_usage.usage_by_pool(self.tx, self.pools())

    def assets(self) -> list[DeclaredAsset]:
        """Return the assets that the user's current DAGs declare."""
        return assets.assets_of(self.current_dags())

    def asset(self, asset_id: int) -> DeclaredAsset:
        """Return an asset by its numeric id, or raise if there is none."""
        for declared in self.assets():
            if numeric_id(declared.asset.uri) == asset_id:
                return declared
        raise NotFoundError(f"No DAG declares an asset with the id {asset_id}.")

    def latest_event(self, uri: str) -> AssetEvent | None:
        """Return an asset's latest event, of those that the user may see."""
        events = assets.latest_events(self.tx, uri_key(uri), 1)
        return events[0][0] if events else None

    def queued_events(self, dag_id: str) -> list[tuple[str, datetime]]:
        """Return the asset URI and the time of each event that waits for a DAG, even if its source is hidden."""
        self.dag(dag_id)
        with visibility.unrestricted(self.tx):
            return [(event.uri, event.created_at) for event in queued_events(self.tx, dag_id)]

    @cached_property
    def pending_asset_keys(self) -> dict[str, set[str]]:
        """For each consumer DAG, the parts of its asset condition that have a pending event."""
        return assets.pending_keys_by_dag(self.tx)

    @cached_property
    def partition_counts(self) -> Counter[str]:
        """For each consumer DAG, the number of its partitions that have no run yet."""
        return assets.count_waiting_partitions(self.tx)

    @cached_property
    def failing_cursors(self) -> list[AssetCursor]:
        """The cursors of the asset watchers and event filters that are failing."""
        return assets.failing_cursors(self.tx)

    def asset_errors(self, declared: DeclaredAsset) -> list[str]:
        """Return a sentence for each failing watcher or event filter of an asset."""
        cursors = [cursor for cursor in self.failing_cursors if cursor.uri == declared.asset.uri]
        if not cursors:
            return []
        errors = [error for dag_id, _ in declared.uses for error in assets.describe_errors(cursors, self.dag(dag_id))]
        return list(dict.fromkeys(text for _, text in errors))

    def plan_clear(self, selection: Selection) -> Plan:
        """Plan a clear, and check that the user may edit every DAG that an ExternalTaskMarker leads it to."""
        self.dag(selection.dag_id, Permission.EDIT)
        with visibility.unrestricted(self.tx):
            plan = plans.plan_clear(self.tx, selection)
        return self.check_plan(plan)

    def check_plan(self, plan: Plan, permission: Permission = Permission.EDIT) -> Plan:
        """Check the user's permission on each DAG of a plan, and return the plan without its hidden consumers."""
        hidden = self.hidden_dags()
        for dag_id in {run.dag_id for run in plan.runs}:
            if dag_id in hidden:
                fix = Phrase("This involves a DAG whose access_control lets none of your roles see it.")
                raise ForbiddenError(Phrase("You may not {act}. {fix}", act=Phrase(permission), fix=fix))
            self.dag(dag_id, permission)
        return replace(plan, consumers=[dag_id for dag_id in plan.consumers if dag_id not in hidden])

    def explain_dag(self, dag_id: str) -> list[Cause]:
        """Return the chain of causes that `windward why` gives for a DAG."""
        return [self._redact(cause) for cause in why.explain_dag(self.tx, dag_id, server_is_up=True)]

    def explain_run(self, run: Run) -> list[Cause]:
        """Return the chain of causes that `windward why` gives for a run."""
        return [self._redact(cause) for cause in why.explain_run(self.tx, run, server_is_up=True)]

    def explain_task(self, run: Run, task_id: str, map_index: int | None) -> list[Cause]:
        """Return the chain of causes that `windward why` gives for a task instance."""
        return [self._redact(cause) for cause in why.explain_task(self.tx, run, task_id, map_index, server_is_up=True)]

    def direct_causes(self, unblocked: Iterable[Sequence[Run]]) -> list[Cause]:
        """Return the cause for each DAG whose active runs one task explains, with one query."""
        return [self._redact(cause) for cause in why.direct_causes(self.tx, unblocked)]

    def direct_blockers(self, active: Sequence[Run]) -> list[Cause]:
        """Return the cause for each DAG that a task's own reason blocks, with one query."""
        return [self._redact(cause) for cause in why.direct_blockers(self.tx, active)]

    def visible_actor(self, name: str | None) -> str | None:
        """Return the name of whoever triggered a run, or a placeholder if that is a task of a hidden DAG."""
        if name and name.startswith(_TASK_PREFIX) and self._is_in_hidden_dag(name.removeprefix(_TASK_PREFIX)):
            return Phrase("a task that you may not see")
        return name

    def visible_reason(self, reason: Reason | None) -> Reason | None:
        """Return why a task waits, without the name or the progress of a hidden DAG."""
        if reason and reason.code in why.EXTERNAL_WAIT_REASONS and self._is_in_hidden_dag(reason.subject):
            return Reason(ReasonCode.EXTERNAL_TASK, detail=Phrase("a DAG that you may not see"))
        return reason

    def change_position(self) -> ChangePosition:
        """Return the store's change position as of this transaction. It is the same for every user."""
        with visibility.unrestricted(self.tx):
            return runs.change_position(self.tx)

    def poll_changes(self, since: ChangePosition, dag_id: str) -> tuple[ChangePosition, bool]:
        """Return the latest change position, and whether a DAG, or anything if `dag_id` is empty, has changed."""
        with self._store.read() as tx:
            position = runs.change_position(tx)
            return position, position != since and (not dag_id or runs.has_changed(tx, dag_id, since))

    @cached_property
    def _all_dags(self) -> list[Dag]:
        all_dags = dags.list_dags(self.tx)
        self._dags |= {dag.dag_id: dag for dag in all_dags}
        return all_dags

    def _is_in_hidden_dag(self, name: str) -> bool:
        """Return whether a name, `DAG` or `DAG.TASK`, belongs to a hidden DAG. Both ids can contain dots."""
        parts, hidden = name.split("."), self.hidden_dags()
        return any(".".join(parts[:count]) in hidden for count in range(1, len(parts) + 1))

    def _redact(self, cause: Cause) -> Cause:
        """Return the cause without secrets and without the names of hidden DAGs."""
        reason = self.visible_reason(cause.reason)
        text = mask_text(self.masker, reason.phrase if reason and reason != cause.reason else cause.text)
        failure = cause.failure and cause.failure.masked(self.masker.mask)
        items = [mask_text(self.masker, item) for item in cause.items]
        return dataclasses.replace(cause, reason=reason, text=text, failure=failure, items=items)
