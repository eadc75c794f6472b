"""Find the dependencies between DAGs: shared assets, sensors and triggered runs."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from windward.model.assets import AssetSpec, expression_keys
from windward.model.errors import ConflictError, NotFoundError, suggestion
from windward.model.records import Dag
from windward.model.spec import AssetUse
from windward.queries import lookups
from windward.store.db.database import Transaction


@dataclass
class DeclaredAsset:
    asset: AssetSpec
    #: Each DAG that names it, and how.
    uses: list[tuple[str, AssetUse]] = field(default_factory=list)
    consumers: list[str] = field(default_factory=list)

    def tasks(self, role: str) -> list[tuple[str, str]]:
        """Each with its DAG."""
        return [(dag_id, use.task_id or "") for dag_id, use in self.uses if use.role == role]

    @property
    def producers(self) -> list[str]:
        return [".".join(each) for each in self.tasks("outlet")]

    def only_producer(self) -> str:
        """The DAG to trigger for an update."""
        dag_ids = sorted({dag_id for dag_id, _ in self.tasks("outlet")})
        if not dag_ids:
            raise NotFoundError(f"No DAG has asset {self.asset.name!r} as an outlet.")
        if len(dag_ids) > 1:
            raise ConflictError(
                f"Several DAGs produce asset {self.asset.name!r}. Trigger one of: {', '.join(dag_ids)}."
            )
        return dag_ids[0]


def declared_assets(tx: Transaction) -> list[DeclaredAsset]:
    return assets_of(lookups.current_dags(tx))


def assets_of(dags: Iterable[Dag]) -> list[DeclaredAsset]:
    by_uri: dict[str, DeclaredAsset] = {}
    waiting: dict[str, list[str]] = {}
    for dag in dags:
        for use in dag.spec.assets:
            by_uri.setdefault(use.asset.uri, DeclaredAsset(use.asset)).uses.append((dag.dag_id, use))
        for key in expression_keys(dag.spec.timing.assets):
            waiting.setdefault(key, []).append(dag.dag_id)
    for each in by_uri.values():
        each.consumers = sorted({dag_id for key in each.asset.keys for dag_id in waiting.get(key, ())})
    return [by_uri[uri] for uri in sorted(by_uri)]


def get_asset(tx: Transaction, name: str) -> DeclaredAsset:
    """By its URI, or else its name."""
    every = declared_assets(tx)
    known = {each.asset.name: each for each in every} | {each.asset.uri: each for each in every}
    if name not in known:
        raise NotFoundError(f"No DAG declares an asset {name!r}. {suggestion(name, known)}".strip())
    return known[name]


@dataclass(frozen=True)
class DagDependency:
    upstream: str
    downstream: str
    #: The upstream DAG triggers the other. If not, the downstream one waits.
    triggers: bool
    #: The sensor or the triggering task.
    task_id: str
    #: The upstream tasks or groups that a sensor waits for. With none, it waits for the whole run.
    targets: tuple[str, ...]


def dependencies_of(dags: Iterable[Dag]) -> list[DagDependency]:
    """The DAG at the other end may not exist."""
    found = []
    for dag in (dag for dag in dags if not dag.removed_at):
        for each in dag.spec.references:
            if each.kind == "triggers":
                found.append(DagDependency(dag.dag_id, each.name, True, each.task_id, ()))
            elif each.kind == "watches":
                found.append(DagDependency(each.name, dag.dag_id, False, each.task_id, each.targets))
    return found


def connected_dependencies(ties: list[DagDependency], dag_ids: Iterable[str]) -> list[DagDependency]:
    """Those that lead to some DAGs, or follow from them."""
    centre, found = set(dag_ids), set[DagDependency]()
    for upwards in (True, False):
        onward: dict[str, list[DagDependency]] = {}
        for tie in ties:
            onward.setdefault(tie.downstream if upwards else tie.upstream, []).append(tie)
        line = list(centre)
        for dag_id in line:
            for tie in onward.pop(dag_id, ()):
                found.add(tie)
                line.append(tie.upstream if upwards else tie.downstream)
    return [tie for tie in ties if tie in found]
