"""The assets that DAGs declare, and who is on each side of them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from windward.model.assets import AssetSpec, keys_of
from windward.model.errors import ConflictError, NotFoundError, suggestion
from windward.model.records import Dag
from windward.model.spec import AssetUse
from windward.scheduler.reading import queries
from windward.store.database import Transaction


@dataclass
class Declared:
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


def declared(tx: Transaction) -> list[Declared]:
    return declared_by(queries.current_dags(tx))


def declared_by(dags: Iterable[Dag]) -> list[Declared]:
    by_uri: dict[str, Declared] = {}
    waiting: dict[str, list[str]] = {}
    for dag in dags:
        for use in dag.spec.assets:
            by_uri.setdefault(use.asset.uri, Declared(use.asset)).uses.append((dag.dag_id, use))
        for key in keys_of(dag.spec.timing.assets):
            waiting.setdefault(key, []).append(dag.dag_id)
    for each in by_uri.values():
        each.consumers = sorted({dag_id for key in each.asset.keys for dag_id in waiting.get(key, ())})
    return [by_uri[uri] for uri in sorted(by_uri)]


def named(tx: Transaction, name: str) -> Declared:
    """By its URI, or else its name."""
    every = declared(tx)
    known = {each.asset.name: each for each in every} | {each.asset.uri: each for each in every}
    if name not in known:
        raise NotFoundError(f"No DAG declares an asset {name!r}. {suggestion(name, known)}".strip())
    return known[name]
