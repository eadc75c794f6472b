"""When a consumer's partition is complete, and what it lacks until then."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime

from windward.model.assets import Condition, is_met
from windward.model.records import Partition, Share


def arrived(shares: Iterable[Share]) -> dict[str, set[str]]:
    """The keys that have come from each asset."""
    found = defaultdict(set)
    for share in shares:
        for asset in share.assets:
            found[asset].add(share.key)
    return dict(found)


def satisfied(partition: Partition, shares: Iterable[Share]) -> set[str]:
    """The parts of the condition from which nothing more is needed."""
    needs = partition.needs
    return {asset for asset, keys in arrived(shares).items() if asset not in needs or needs[asset].is_met(keys)}


def is_complete(partition: Partition, shares: Iterable[Share], condition: Condition | None) -> bool:
    return condition is not None and is_met(condition, satisfied(partition, shares))


def date_of(shares: Sequence[Share]) -> datetime | None:
    """None unless they agree."""
    read = {share.date for share in shares if share.date and not share.carried}
    dates = read or {share.date for share in shares if share.date}
    return dates.pop() if len(dates) == 1 else None
