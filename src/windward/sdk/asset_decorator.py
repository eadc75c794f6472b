"""`@asset`: an asset, the DAG that makes it and that DAG's one task, from a single function."""

import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

from windward.model.assets import Condition
from windward.sdk.assets import Asset, AssetAll, BaseAsset
from windward.sdk.calling import completed
from windward.sdk.context import Context
from windward.sdk.dag import DAG
from windward.sdk.operator import BaseOperator
from windward.sdk.task_decorator import TaskFactory

_OF_ASSET = ("watchers", "uri", "group", "extra")
_NOT_INLETS = ("self", "context", "outlet_events")


class _AssetMainOperator(BaseOperator):
    custom_operator_name = "@asset"

    def __init__(self, *, function: Callable[..., Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.python_callable = function

    def execute(self, context: Context) -> Any:
        """A parameter gets the asset of that name, unless it is `self`, `context` or `outlet_events`."""
        given = {"self": self.outlets[0], "context": context, "outlet_events": context["outlet_events"]}
        arguments = {name: given[name] for name in inspect.signature(self.python_callable).parameters if name in given}
        for name in _inlet_names(self.python_callable):
            arguments[name] = context["inlet_events"].asset_named(name)
        return completed(self.python_callable(**arguments), context)


class MultiAssetDefinition(BaseAsset):
    def __init__(self, outlets: Collection[Asset]) -> None:
        self._all = AssetAll(*outlets)

    def condition(self) -> Condition:
        return self._all.condition()

    def iter_assets(self) -> Iterator[Asset]:
        return self._all.iter_assets()


class AssetDecorator:
    def __call__(self, *, schedule: Any, name: str | None = None, **options: Any) -> Callable[[Any], Asset]:
        """`options` are those of Asset and of DAG."""

        def decorate(function: Any) -> Asset:
            own = {key: options[key] for key in _OF_ASSET if key in options}
            made = Asset(name or function.__name__, **own)
            _build(function, [made], schedule, {"dag_id": made.name, **{k: options[k] for k in options.keys() - own}})
            return made

        return decorate

    def multi(self, *, schedule: Any, outlets: Collection[Asset], **options: Any) -> Callable[[Any], BaseAsset]:
        """For a function that makes several assets."""

        def decorate(function: Any) -> BaseAsset:
            _build(function, outlets, schedule, {"dag_id": function.__name__, **options})
            return MultiAssetDefinition(outlets)

        return decorate


asset = AssetDecorator()


def _build(function: Any, outlets: Collection[Asset], schedule: Any, options: dict[str, Any]) -> None:
    with DAG(schedule=schedule, **options):
        if isinstance(function, TaskFactory):
            function.override(outlets=[*outlets])()
        else:
            inlets = [Asset.ref(name=name) for name in _inlet_names(function)]
            _AssetMainOperator(task_id=function.__name__, function=function, inlets=inlets, outlets=[*outlets])


def _inlet_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return [each.name for each in named if each.name not in _NOT_INLETS and each.default is each.empty]
