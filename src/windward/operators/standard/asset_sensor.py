"""`AssetEventSensor`, and the time bounds that it can take from its run."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, ClassVar, Protocol

from windward.sdk.assets import Asset, AssetAlias, AssetRef
from windward.sdk.definitions.sensors import BaseSensorOperator, PokeReturnValue
from windward.sdk.execution.asset_events import AssetEvent, InletEvents
from windward.sdk.execution.context import Context


class AssetEventTimeBound(Protocol):
    """Anything that gives the sensor's `after` or `before` from the task's context."""

    def resolve(self, context: Context) -> datetime | str: ...


@dataclass(kw_only=True)
class _RunTime:
    """A time of the sensor's own run, plus `offset`."""

    #: The attribute of the run that holds the time.
    attribute: ClassVar[str]
    offset: timedelta = timedelta(0)

    def resolve(self, context: Context) -> datetime:
        moment: datetime | None = getattr(context["dag_run"], self.attribute)
        if moment is None:
            raise ValueError(f"{type(self).__name__} needs a run with a {self.attribute}. Use RunAfter instead.")
        return moment + self.offset


class RunStart(_RunTime):
    """The time at which the run started."""

    attribute = "start_date"


class RunAfter(_RunTime):
    """The time at which the run became due. Unlike its start, a clear does not change it."""

    attribute = "run_after"


class LogicalDate(_RunTime):
    """The run's logical date."""

    attribute = "logical_date"


class DataIntervalStart(_RunTime):
    """The start of the run's data interval."""

    attribute = "data_interval_start"


class DataIntervalEnd(_RunTime):
    """The end of the run's data interval."""

    attribute = "data_interval_end"


TimeBound = datetime | str | AssetEventTimeBound | Callable[..., datetime | str]


class AssetEventSensor(BaseSensorOperator):
    """Waits until enough events of an asset match its filters, and returns those events as dicts.

    `process_result` can replace the list of events before it is counted. With `count_policy="exact"`, the sensor
    keeps waiting if there are more events than `expected_count`.
    """

    template_fields: Collection[str] = ("partition_key", "partition_key_regexp_pattern", "extra", "after", "before")

    def __init__(
        self,
        *,
        asset: Asset | AssetAlias | AssetRef,
        after: TimeBound | None = None,
        before: TimeBound | None = None,
        ascending: bool = True,
        limit: int | None = None,
        partition_key: str | None = None,
        partition_key_regexp_pattern: str | None = None,
        extra: dict[str, str] | None = None,
        expected_count: int = 1,
        count_policy: str = "minimum",
        process_result: Callable[[list[AssetEvent]], list[Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(asset, Asset | AssetAlias | AssetRef):
            raise TypeError(f"asset is {asset!r}. Use one Asset, AssetAlias or Asset.ref(...).")
        self.asset = asset
        if asset not in self.inlets:
            self.inlets = [*self.inlets, asset]
        self.after, self.before = after, before
        self.ascending, self.limit = ascending, limit
        self.partition_key, self.partition_key_regexp_pattern = partition_key, partition_key_regexp_pattern
        self.extra = extra
        self.expected_count, self.count_policy = expected_count, count_policy
        self.process_result = process_result
        self._check_filters()
        self._check_counts()

    def render_template(self, content: Any, context: Context, *args: Any, **kwargs: Any) -> Any:
        is_bound = content is self.after or content is self.before
        if is_bound and hasattr(content, "resolve"):
            return content.resolve(context)
        return super().render_template(content, context, *args, **kwargs)

    def poke(self, context: Context) -> PokeReturnValue:
        self._check_filters()  # A template can give None.
        events = InletEvents([self.asset])[self.asset].ascending(self.ascending)
        for name in ("after", "before", "partition_key", "partition_key_regexp_pattern", "limit"):
            if getattr(self, name) is not None:
                getattr(events, name)(getattr(self, name))
        for key, value in (self.extra or {}).items():
            events.extra(key, value)
        found = self.process_result(list(events)) if self.process_result else events
        is_exact = self.count_policy == "exact"
        wanted = "exactly" if is_exact else "at least"
        self.log.info("%d events match, and it needs %s %d.", len(found), wanted, self.expected_count)
        if len(found) < self.expected_count or (is_exact and len(found) > self.expected_count):
            return PokeReturnValue(is_done=False)
        plain = [item.model_dump(mode="json") if hasattr(item, "model_dump") else item for item in found]
        return PokeReturnValue(is_done=True, xcom_value=plain)

    def _check_filters(self) -> None:
        filters = (self.after, self.before, self.partition_key, self.partition_key_regexp_pattern, self.extra or None)
        if all(given is None for given in filters):
            raise ValueError(
                "AssetEventSensor has no filter, so any old event would end its wait. "
                "Give it after, before, partition_key, partition_key_regexp_pattern or extra."
            )

    def _check_counts(self) -> None:
        if self.count_policy not in ("minimum", "exact"):
            raise ValueError(f"count_policy is {self.count_policy!r}. Use 'minimum' or 'exact'.")
        if self.expected_count < 0:
            raise ValueError(f"expected_count is {self.expected_count}. Use 0 or more.")
        min_limit = 1
        if not self.process_result:  # An exact count must be able to see one event too many.
            min_limit = max(self.expected_count + 1 if self.count_policy == "exact" else self.expected_count, 1)
        if self.limit is not None and self.limit < min_limit:
            raise ValueError(f"limit is {self.limit}, which is too low to check the count. Use {min_limit} or more.")
