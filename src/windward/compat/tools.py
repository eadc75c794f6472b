"""The small functions that DAGs and providers import from `airflow.utils.helpers`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from windward.sdk.authoring import NOTSET

T = TypeVar("T")


def chunks(items: Sequence[T], chunk_size: int) -> Iterator[Sequence[T]]:
    if chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}. Use 1 or more.")
    return (items[start : start + chunk_size] for start in range(0, len(items), chunk_size))


def as_flattened_list(iterable: Iterable[Iterable[T]]) -> list[T]:
    return [item for part in iterable for item in part]


def is_container(obj: object) -> bool:
    return isinstance(obj, Iterable) and not isinstance(obj, str)


def exactly_one(*args: object) -> bool:
    return sum(map(bool, args)) == 1


def at_most_one(*args: object) -> bool:
    return sum(each is not NOTSET and bool(each) for each in args) <= 1


def merge_dicts(dict1: Mapping[Any, Any], dict2: Mapping[Any, Any]) -> dict[Any, Any]:
    """At every depth, the second wins."""
    both = {key for key, value in dict2.items() if isinstance(value, dict) and isinstance(dict1.get(key), dict)}
    return {**dict1, **dict2} | {key: merge_dicts(dict1[key], dict2[key]) for key in both}


def prune_dict(val: Any, mode: str = "strict") -> Any:
    """Drop None at every depth; with `mode="truthy"`, drop everything that is false."""

    def kept(value: object) -> bool:
        return bool(value) if mode == "truthy" else value is not None

    if isinstance(val, dict):
        return {key: pruned for key, item in val.items() if kept(pruned := prune_dict(item, mode))}
    if isinstance(val, list):
        return [pruned for item in val if kept(pruned := prune_dict(item, mode))]
    return val
