"""The assets that DAGs declare, and who is on each side of them."""

from dataclasses import dataclass, field

from windward.model.assets import AssetSpec, keys_of
from windward.model.errors import NotFoundError, suggestion
from windward.scheduler import queries
from windward.store.database import Transaction


@dataclass
class Declared:
    asset: AssetSpec
    #: Tasks, each after its DAG's id and a dot.
    producers: list[str] = field(default_factory=list)
    consumers: list[str] = field(default_factory=list)


def declared(tx: Transaction) -> list[Declared]:
    by_uri: dict[str, Declared] = {}
    waiting: dict[str, list[str]] = {}
    for dag in queries.current_dags(tx):
        for use in dag.spec.assets:
            each = by_uri.setdefault(use.asset.uri, Declared(use.asset))
            if use.role == "outlet":
                each.producers.append(f"{dag.dag_id}.{use.task_id}")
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
