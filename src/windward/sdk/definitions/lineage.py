"""Inlets and outlets that describe data without scheduling anything, and where hooks report what they touch."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

#: As an inlet: the outlets of the tasks directly upstream.
AUTO = "auto"


class Entity:
    template_fields: ClassVar[tuple[str, ...]]


@dataclass
class File(Entity):
    template_fields = ("url",)
    url: str
    type_hint: str | None = None


@dataclass(kw_only=True)
class Tag(Entity):
    template_fields = ("tag_name",)
    tag_name: str


@dataclass(kw_only=True)
class User(Entity):
    template_fields = ("email", "first_name", "last_name")
    email: str
    first_name: str | None = None
    last_name: str | None = None


@dataclass(kw_only=True)
class Column(Entity):
    template_fields = ("name", "description", "data_type", "tags")
    name: str
    description: str | None = None
    data_type: str
    tags: list[Tag] = field(default_factory=list)


@dataclass(kw_only=True)
class Table(Entity):
    template_fields = ("database", "cluster", "name", "tags", "description", "columns", "owners", "extra")
    database: str
    cluster: str
    name: str
    tags: list[Tag] = field(default_factory=list)
    description: str | None = None
    columns: list[Column] = field(default_factory=list)
    owners: list[User] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    type_hint: str | None = None


def inlets_of(task: Any) -> Iterator[Any]:
    """Its inlets, with AUTO and the ids of upstream tasks replaced by those tasks' outlets."""
    named = {each for each in task.inlets if isinstance(each, str)}
    sources = (named & task.get_flat_relative_ids(upstream=True)) | (task.upstream_task_ids if AUTO in named else set())
    yield from (each for each in task.inlets if not isinstance(each, str))
    for task_id in sorted(sources):
        yield from task.dag.task_dict[task_id].outlets


@dataclass
class HookLineage:
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    extra: list[Any] = field(default_factory=list)


class HookLineageCollector:
    """It keeps nothing, as in an Airflow where no plugin reads it. Such a plugin is refused."""

    has_collected = False
    # The common.compat provider patches a collector that lacks this.
    _extra: ClassVar[dict[str, Any]] = {}

    @property
    def collected_assets(self) -> HookLineage:
        return HookLineage()

    def create_asset(self, *args: Any, **kwargs: Any) -> None:
        pass

    add_input_asset = add_output_asset = add_extra = create_asset
    add_input_dataset = add_output_dataset = create_dataset = create_asset
    collected_datasets = collected_assets


@functools.cache
def get_hook_lineage_collector() -> HookLineageCollector:
    return HookLineageCollector()
