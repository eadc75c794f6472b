"""One request by one user: a view of the store that has only what that user may see."""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cached_property
from typing import TypeVar

from msgspec.structs import replace

from windward.engine.graph import Graph
from windward.model.access import ADMIN, OVER_DAGS, Right, User, least_role_with
from windward.model.assets import uri_key
from windward.model.errors import ForbiddenError, NotFoundError, suggestion
from windward.model.ids import MAX_ID_LENGTH, number_for
from windward.model.phrases import Phrase
from windward.model.plans import Plan
from windward.model.reasons import Reason, Why
from windward.model.records import AssetEvent, Backfill, Dag, Observation, Pool, Run
from windward.protocol.requests import Question
from windward.scheduler import client
from windward.scheduler.accounts import Registry
from windward.scheduler.reading import graphs, lineage, occupancy, queries
from windward.scheduler.reading.queries import pools_of
from windward.scheduler.reading.why import ABOUT_A_DAG
from windward.store import assets, backfills, dags, listings, versions
from windward.store.database import Transaction
from windward.store.search import Is, Search
from windward.store.versions import Version
from windward.web.site import Site

T = TypeVar("T")

#: In a path, stands for every DAG, run or task.
ANY = "~"
#: What the name of an actor starts with if it is a task.
_TASK = "task "


class Visit:
    def __init__(self, site: Site, user: User, token: str) -> None:
        self.site, self.user, self.token = site, user, token
        self.masker = site.server.masker
        self.now = datetime.now(UTC)
        self._reading = contextlib.ExitStack()
        self._dags: dict[str, Dag | None] = {}
        self._versions: dict[str, list[Version]] = {}

    @cached_property
    def tx(self) -> Transaction:
        return self._reading.enter_context(self.site.store.read())

    @cached_property
    def troubled_assets(self) -> list[Observation]:
        return assets.troubled(self.tx)

    def close(self, error: BaseException | None = None) -> None:
        """End the present view. The next read sees whatever has changed.

        If `error` is the database's, this raises what the store makes of it.
        """
        for name in ("tx", "every_dag", "troubled_assets", "_hidden_producers"):
            vars(self).pop(name, None)
        self._dags.clear()
        self._versions.clear()
        if error:
            self._reading.__exit__(type(error), error, error.__traceback__)
        else:
            self._reading.close()

    def send(self, command: Question[T]) -> T:
        self.close()
        return client.send(self.site.store, self.site.settings, command, self.user.username)

    def allowed(self, plan: Plan, right: Right = Right.EDIT) -> Plan:
        """An ExternalTaskMarker can lead a plan into other DAGs."""
        for dag_id in {run.dag_id for run in plan.runs}:
            self.dag(dag_id, right)
        hidden = self.hidden_dags() if plan.consumers else []
        return replace(plan, consumers=[dag_id for dag_id in plan.consumers if dag_id not in hidden])

    @contextlib.contextmanager
    def registry(self) -> Iterator[Registry]:
        self.close()
        with self.site.store.write() as tx:
            yield Registry(tx, self.user.username, self.now)

    def may(self, right: Right, dag: Dag | None = None) -> bool:
        return self.user.may(right, dag.spec.access_control if dag else None)

    def require(self, right: Right, dag: Dag | None = None) -> None:
        if self.may(right, dag):
            return
        if dag and dag.spec.access_control and right in OVER_DAGS.values():
            # The request may have reached the DAG without naming it, as through an ExternalTaskMarker.
            if self.may(Right.READ, dag):
                fix = Phrase("The access_control of DAG '{dag}' gives that to none of your roles.", dag=dag.dag_id)
            else:
                fix = Phrase("This involves a DAG whose access_control lets none of your roles see it.")
        else:
            fix = Phrase("That takes the role {role}.", role=least_role_with(right))
        raise ForbiddenError(Phrase("You may not {act}. {fix}", act=Phrase(right), fix=fix))

    def dag(self, dag_id: str, right: Right = Right.READ) -> Dag:
        if not (found := self.find_dag(dag_id)):
            fix = suggestion(dag_id, [each.dag_id for each in self.current_dags()])
            raise NotFoundError(f"There is no DAG {dag_id[:MAX_ID_LENGTH]!r}. {fix}".strip())
        self.require(right, found)
        return found

    def find_dag(self, dag_id: str) -> Dag | None:
        """Also one that this user may not see."""
        if dag_id not in self._dags:
            self._dags[dag_id] = dags.named(self.tx, dag_id)
        return self._dags[dag_id]

    def sees(self, dag_id: str) -> bool:
        return self.may(Right.READ, self.find_dag(dag_id))

    @cached_property
    def every_dag(self) -> list[Dag]:
        """Also those that this user may not see."""
        found = dags.every(self.tx)
        self._dags |= {dag.dag_id: dag for dag in found}
        return found

    def dags(self, right: Right = Right.READ) -> list[Dag]:
        """With those whose file is gone."""
        return [dag for dag in self.every_dag if self.may(right, dag)]

    def current_dags(self, right: Right = Right.READ) -> list[Dag]:
        return [dag for dag in self.dags(right) if not dag.removed_at]

    def sees_file(self, path: str) -> bool:
        """A file's source and errors tell of every DAG in it."""
        inside = [dag for dag in self.every_dag if dag.path == path and not dag.removed_at]
        return all(self.may(Right.READ, dag) for dag in inside) if inside else self.may(Right.BROWSE)

    def within(self, search: Search, dag_id: str = ANY, field: str = "dag_id") -> Search:
        """The search, kept to one DAG, or to all that the user may see."""
        if dag_id != ANY:
            return search.where(field, Is.EQUAL, self.dag(dag_id).dag_id)
        hidden = self.hidden_dags()
        return search.where(field, Is.NOT_AMONG, hidden) if hidden else search

    def hidden_dags(self) -> list[str]:
        every = () if ADMIN in self.user.roles else self.every_dag
        return [dag.dag_id for dag in every if not self.may(Right.READ, dag)]

    def is_in_hidden_dag(self, name: str) -> bool:
        """Return whether `DAG` or `DAG.TASK` is of a DAG that the user may not see. Both ids can contain dots."""
        parts = name.split(".")
        candidates = (self.find_dag(".".join(parts[:count])) for count in range(1, len(parts) + 1))
        return ADMIN not in self.user.roles and any(dag and not self.may(Right.READ, dag) for dag in candidates)

    def actor(self, name: str | None) -> str | None:
        """Return the name of whoever triggered a run, as the user may see it."""
        if name and name.startswith(_TASK) and self.is_in_hidden_dag(name.removeprefix(_TASK)):
            return Phrase("a task that you may not see")
        return name

    def reason(self, reason: Reason | None) -> Reason | None:
        """Return why a task waits, without the name or the progress of a DAG that the user may not see."""
        if reason and reason.code in ABOUT_A_DAG and self.is_in_hidden_dag(reason.subject):
            return Reason(Why.WATCHING, detail=Phrase("a DAG that you may not see"))
        return reason

    def run(self, dag_id: str, run_id: str) -> Run:
        return queries.run(self.tx, self.dag(dag_id).dag_id, run_id)

    def pools(self) -> dict[str, Pool]:
        return pools_of(self.tx, self.site.settings)

    def usage(self) -> dict[str, occupancy.Usage]:
        """Return the usage of each pool by the DAGs that the user may see."""
        return occupancy.of_pools(self.tx, self.pools(), set(self.hidden_dags()))

    def assets(self) -> list[lineage.Declared]:
        return lineage.declared_by(self.current_dags())

    def about_assets(self, search: Search) -> Search:
        """A search for events, less those of a DAG that is hidden, or of an asset that only such DAGs name."""
        if not self.hidden_dags():
            return search
        known = [each.asset.uri for each in lineage.declared_by(self.every_dag)]
        hidden = set(known).difference(each.asset.uri for each in self.assets())
        search = self.within(search, field="source_dag_id").where("uri", Is.NOT_AMONG, sorted(hidden))
        return search.where("task_of_deleted_run", Is.NOT_AMONG, sorted(self._hidden_producers))

    def sees_event(self, event: AssetEvent, source: Run | None) -> bool:
        return self.sees(source.dag_id) if source else event.task_id not in self._hidden_producers

    def latest_event(self, uri: str) -> AssetEvent | None:
        """Return the asset's latest event of those that the user may see."""
        found = assets.latest(self.tx, uri_key(uri), 1)
        if found and not self.sees_event(*found[0]):
            search = self.about_assets(Search(order=["-id"], limit=1, cursor=""))
            found = listings.events(self.tx, search, uri_key(uri)).rows
        return found[0][0] if found else None

    @cached_property
    def _hidden_producers(self) -> set[str]:
        """The ids of the tasks with outlets in hidden DAGs. Once its run is deleted, an event has only that id."""
        dags = map(self.find_dag, self.hidden_dags())
        uses = [use for dag in dags if dag for use in dag.spec.assets]
        return {use.task_id for use in uses if use.role == "outlet" and use.task_id}

    def asset(self, number: int) -> lineage.Declared:
        for each in self.assets():
            if number_for(each.asset.uri) == number:
                return each
        raise NotFoundError(f"No DAG declares an asset with the id {number}.")

    def backfill(self, key: int, right: Right = Right.READ) -> Backfill:
        found = backfills.by_id(self.tx, key)
        if not found or not self.sees(found.dag_id):
            raise NotFoundError(f"There is no backfill {key}.")
        self.dag(found.dag_id, right)
        return found

    def graph(self, of: Dag | Run) -> Graph:
        return graphs.named(self.tx, of.graph)

    def versions(self, dag_id: str) -> list[Version]:
        if dag_id not in self._versions:
            self._versions[dag_id] = versions.of_dag(self.tx, dag_id)
        return self._versions[dag_id]

    def title_of(self, dag_id: str) -> str:
        dag = self.find_dag(dag_id)
        return (dag and dag.spec.display_name) or dag_id
