"""One request by one user: a view of the store that has only what that user may see."""

import contextlib
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from functools import cached_property
from typing import TypeVar

from msgspec.structs import replace

from windward import client
from windward.auth import UserManager
from windward.engine.graph import Graph
from windward.model.access import DAG_PERMISSIONS, Permission, User, lowest_role_with
from windward.model.assets import uri_key
from windward.model.errors import ForbiddenError, NotFoundError, suggestion
from windward.model.i18n import Phrase
from windward.model.ids import MAX_ID_LENGTH, numeric_id
from windward.model.plans import Plan, Selection
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import AssetCursor, AssetEvent, Backfill, Dag, Pool, Run
from windward.protocol.task_api import Request
from windward.queries import lineage, lookups, plans, pool_usage, summaries, visibility
from windward.queries.listings import Op, Search
from windward.queries.lookups import get_pools
from windward.queries.why import EXTERNAL_WAIT_REASONS
from windward.store import assets, backfills, dags
from windward.store.dags import DagVersion
from windward.store.db.database import Transaction
from windward.web.core.state import AppState

T = TypeVar("T")

#: In a path, stands for every DAG, run or task.
ANY = "~"
#: What the name of an actor starts with if it is a task.
_TASK = "task "


class RequestContext:
    def __init__(self, site: AppState, user: User, token: str) -> None:
        self.site, self.user, self.token = site, user, token
        self.masker = site.server.masker
        self.now = datetime.now(UTC)
        self._reading = contextlib.ExitStack()
        self._dags: dict[str, Dag | None] = {}
        self._versions: dict[str, list[DagVersion]] = {}

    @cached_property
    def tx(self) -> Transaction:
        """A read transaction that returns only the rows which the user may see."""
        tx = self._reading.enter_context(self.site.store.read())
        visibility.restrict(tx, self.user)
        return tx

    @cached_property
    def troubled_assets(self) -> list[AssetCursor]:
        return assets.failing_cursors(self.tx)

    @cached_property
    def pending_asset_keys(self) -> dict[str, set[str]]:
        return summaries.pending_asset_keys(self.tx)

    def close(self, error: BaseException | None = None) -> None:
        """End the present view. The next read sees whatever has changed.

        If `error` is the database's, this raises what the store makes of it.
        """
        for name in ("tx", "_all_dags", "troubled_assets", "broken_paths", "pending_asset_keys"):
            vars(self).pop(name, None)
        self._dags.clear()
        self._versions.clear()
        if error:
            self._reading.__exit__(type(error), error, error.__traceback__)
        else:
            self._reading.close()

    def send(self, command: Request[T]) -> T:
        self.close()
        return client.send(self.site.store, self.site.settings, command, self.user.username)

    def plan_clear(self, selection: Selection) -> Plan:
        """Plan a clear, and check that the user may edit every DAG that an ExternalTaskMarker leads it to."""
        self.dag(selection.dag_id, Permission.EDIT)
        with visibility.unrestricted(self.tx):
            plan = plans.plan_clear(self.tx, selection)
        return self.allowed(plan)

    def allowed(self, plan: Plan, right: Permission = Permission.EDIT) -> Plan:
        """Check the user's right on each DAG of a plan, and return the plan without its hidden consumers."""
        hidden = self.hidden_dags()
        for dag_id in {run.dag_id for run in plan.runs}:
            if dag_id in hidden:
                fix = Phrase("This involves a DAG whose access_control lets none of your roles see it.")
                raise ForbiddenError(Phrase("You may not {act}. {fix}", act=Phrase(right), fix=fix))
            self.dag(dag_id, right)
        return replace(plan, consumers=[dag_id for dag_id in plan.consumers if dag_id not in hidden])

    @contextlib.contextmanager
    def registry(self) -> Iterator[UserManager]:
        self.close()
        with self.site.store.write() as tx:
            yield UserManager(tx, self.user.username, self.now)

    def may(self, right: Permission, dag: Dag | None = None) -> bool:
        return self.user.may(right, dag.spec.access_control if dag else None)

    def require(self, right: Permission, dag: Dag | None = None) -> None:
        if self.may(right, dag):
            return
        if dag and dag.spec.access_control and right in DAG_PERMISSIONS.values():
            fix = Phrase("The access_control of DAG '{dag}' gives that to none of your roles.", dag=dag.dag_id)
        else:
            fix = Phrase("That takes the role {role}.", role=lowest_role_with(right))
        raise ForbiddenError(Phrase("You may not {act}. {fix}", act=Phrase(right), fix=fix))

    def dag(self, dag_id: str, right: Permission = Permission.READ) -> Dag:
        if not (found := self.find_dag(dag_id)):
            fix = suggestion(dag_id, [each.dag_id for each in self.current_dags()])
            # A hidden DAG looks like an unknown one. As in Airflow, the status depends only on the user's roles.
            error = NotFoundError if self.may(right) else ForbiddenError
            raise error(f"There is no DAG {dag_id[:MAX_ID_LENGTH]!r}. {fix}".strip())
        self.require(right, found)
        return found

    def find_dag(self, dag_id: str) -> Dag | None:
        if dag_id not in self._dags:
            self._dags[dag_id] = dags.get_dag(self.tx, dag_id)
        return self._dags[dag_id]

    @cached_property
    def _all_dags(self) -> list[Dag]:
        found = dags.list_dags(self.tx)
        self._dags |= {dag.dag_id: dag for dag in found}
        return found

    def dags(self, right: Permission = Permission.READ) -> list[Dag]:
        """With those whose file is gone."""
        return [dag for dag in self._all_dags if self.may(right, dag)]

    def current_dags(self, right: Permission = Permission.READ) -> list[Dag]:
        return [dag for dag in self.dags(right) if not dag.removed_at]

    @cached_property
    def broken_paths(self) -> set[str]:
        """The paths of all files with an import error. Hidden ones are included, so never show these."""
        with visibility.unrestricted(self.tx):
            return {file.path for file in dags.broken_files(self.tx)}

    def within(self, search: Search, dag_id: str) -> Search:
        """Return the search, narrowed to one DAG unless `dag_id` is `ANY`."""
        return search if dag_id == ANY else search.where("dag_id", Op.EQUAL, self.dag(dag_id).dag_id)

    def hidden_dags(self) -> dict[str, Dag]:
        return visibility.hidden_dags(self.tx)

    def is_in_hidden_dag(self, name: str) -> bool:
        """Return whether `DAG` or `DAG.TASK` is of a DAG that the user may not see. Both ids can contain dots."""
        parts, hidden = name.split("."), self.hidden_dags()
        return any(".".join(parts[:count]) in hidden for count in range(1, len(parts) + 1))

    def actor(self, name: str | None) -> str | None:
        """Return the name of whoever triggered a run, as the user may see it."""
        if name and name.startswith(_TASK) and self.is_in_hidden_dag(name.removeprefix(_TASK)):
            return Phrase("a task that you may not see")
        return name

    def reason(self, reason: Reason | None) -> Reason | None:
        """Return why a task waits, without the name or the progress of a DAG that the user may not see."""
        if reason and reason.code in EXTERNAL_WAIT_REASONS and self.is_in_hidden_dag(reason.subject):
            return Reason(ReasonCode.EXTERNAL_TASK, detail=Phrase("a DAG that you may not see"))
        return reason

    def run(self, dag_id: str, run_id: str) -> Run:
        return lookups.get_run(self.tx, self.dag(dag_id).dag_id, run_id)

    def pools(self) -> dict[str, Pool]:
        return get_pools(self.tx, self.site.settings)

    def usage(self) -> dict[str, pool_usage.PoolUsage]:
        """Return the usage of each pool by the DAGs that the user may see."""
        return pool_usage.usage_by_pool(self.tx, self.pools())

    def assets(self) -> list[lineage.DeclaredAsset]:
        return lineage.assets_of(self.current_dags())

    def latest_event(self, uri: str) -> AssetEvent | None:
        found = assets.latest_events(self.tx, uri_key(uri), 1)
        return found[0][0] if found else None

    def queued_events(self, dag_id: str) -> list[tuple[str, datetime]]:
        """Return the asset URI and the time of each event that waits for a DAG, even if its source is hidden."""
        self.dag(dag_id)
        with visibility.unrestricted(self.tx):
            return [(event.uri, event.created_at) for event in assets.queued_events(self.tx, dag_id)]

    def asset(self, number: int) -> lineage.DeclaredAsset:
        for each in self.assets():
            if numeric_id(each.asset.uri) == number:
                return each
        raise NotFoundError(f"No DAG declares an asset with the id {number}.")

    def backfill(self, key: int, right: Permission = Permission.READ) -> Backfill:
        found = backfills.by_id(self.tx, key)
        if not found:
            raise NotFoundError(f"There is no backfill {key}.")
        self.dag(found.dag_id, right)
        return found

    def graph(self, of: Dag | Run) -> Graph:
        return lookups.get_graph(self.tx, of.graph)

    def versions(self, dag_id: str) -> list[DagVersion]:
        self.load_versions([dag_id])
        return self._versions[dag_id]

    def load_versions(self, dag_ids: Collection[str]) -> None:
        """Read the versions of many DAGs in one query, so that `versions` needs none for each."""
        if missing := set(dag_ids) - self._versions.keys():
            self._versions |= summaries.versions_by_dag(self.tx, missing)

    def position(self) -> summaries.ChangePosition:
        """Return the store's change position, which must be the same for every user."""
        with visibility.unrestricted(self.tx):
            return summaries.change_position(self.tx)

    def title_of(self, dag_id: str) -> str:
        dag = self.find_dag(dag_id)
        return (dag and dag.spec.display_name) or dag_id
