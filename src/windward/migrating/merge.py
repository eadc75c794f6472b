"""The three-way merge of named values: Airflow's, Windward's, and both as they were at the last import."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from windward.migrating.job import Agreed, Job, fingerprint
from windward.migrating.source import Row

T = TypeVar("T")


def merge(
    job: Job,
    kind: str,
    rows: Mapping[str, Row | None],
    read: Callable[[Row], T],
    here: Callable[[str], T | None],
    apply: Callable[[str, T | None], None],
    title: Callable[[str], str],
    never_deleted: frozenset[str] = frozenset(),
) -> None:
    """Follow each change that only Airflow has made. `apply` gets None for a value that is to be deleted."""
    agreed, count = job.memo.agreed.setdefault(kind, {}), job.report.count(f"{kind}s")
    theirs: dict[str, Row | None] = dict.fromkeys(agreed.keys() - never_deleted if job.is_same_source else ())
    theirs |= rows
    for name in agreed.keys() - theirs.keys():
        del agreed[name]
    for name, row in theirs.items():
        with job.reading(title(name)):
            value = read(row) if row else None
            now, before = Agreed(fingerprint(value), fingerprint(here(name))), agreed.get(name, Agreed())
            if now.theirs in (now.ours, before.theirs):
                agreed[name] = now if now.theirs == now.ours else before
                count.unchanged += value is not None
                continue
            winner = "airflow" if now.ours == before.ours else job.settle(title(name))
            if winner == "airflow":
                apply(name, value)
                agreed[name] = Agreed(now.theirs, now.theirs)
                count.removed += value is None
                count.new += not now.ours
                count.changed += value is not None and now.ours is not None
            elif winner:
                agreed[name] = Agreed(now.theirs, before.ours)
