"""What an attempt leaves behind: its XComs, its asset events and the tasks that it skips."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from windward.protocol.reports import Emitted, Finished
from windward.protocol.requests import MAX_XCOM_IN_ROW
from windward.sdk import runtime, xcoms
from windward.sdk.exceptions import (
    AirflowException,
    UnmappableXComLengthPushed,
    UnmappableXComTypePushed,
    XComForMappingNotPushed,
)
from windward.sdk.instances import TaskInstance
from windward.sdk.operator import BaseOperator
from windward.sdk.xcom_arg import RETURN_KEY


class Results:
    def __init__(self, ti: TaskInstance) -> None:
        self.events: list[Emitted] = []
        self._ti = ti
        self._xcoms: dict[str, bytes] = {}
        self._length: int | None = None

    def take(self, returned: Any) -> None:
        task = self._ti.task
        result = returned if task.do_xcom_push else None
        # A post_execute hook may pull the result. Otherwise it travels with the report, which saves a commit.
        watched = task._post_execute_hook or type(task).post_execute is not BaseOperator.post_execute
        outputs = {
            str.__str__(key): xcoms.encoded(self._ti.dag_run.info, self._ti.task_id, key, value)
            for key, value in _outputs(task, result).items()
        }
        # A large one goes to a file. If that fails, it does so here, where retries and callbacks see the error.
        if watched or any(len(data) > MAX_XCOM_IN_ROW for data in outputs.values()):
            for key, data in outputs.items():
                xcoms.push(self._ti.launch, key, data)
        else:
            self._xcoms |= outputs
        if result is not None:
            self._length = len(result) if _can_be_mapped(result) else 0
        if task.feeds_a_map and self._ti.map_index < 0:
            _check_for_mapping(result)

    def added_to(self, report: Finished) -> Finished:
        skips = sorted(map(str.__str__, self._ti.skips))
        return replace(report, xcoms=self._xcoms, events=self.events, skip=skips, result_length=self._length)


def _outputs(task: BaseOperator, result: Any) -> dict[str, Any]:
    if result is None or not task.multiple_outputs:
        return {} if result is None else {RETURN_KEY: result}
    if not isinstance(result, Mapping) or not all(isinstance(key, str) for key in result):
        raise AirflowException(
            f"With multiple_outputs a task must return a dict with text keys, not this {type(result).__name__}. "
            "Return one, or set multiple_outputs=False."
        )
    return {**result, RETURN_KEY: result}


def _can_be_mapped(result: object) -> bool:
    return isinstance(result, Sequence | Mapping) and not isinstance(result, str | bytes | bytearray)


def _check_for_mapping(result: Any) -> None:
    if result is None:
        raise XComForMappingNotPushed(
            "Other tasks are mapped over its result, and it has none. Return a list, if only []."
        )
    if not _can_be_mapped(result):
        kind = type(result).__name__
        raise UnmappableXComTypePushed(
            f"Other tasks are mapped over its result, which is a {kind}. Return a list or a dict."
        )
    if len(result) > (limit := runtime.settings().core.max_map_length):
        raise UnmappableXComLengthPushed(
            f"Other tasks are mapped over its result, which has {len(result):,} items, and [core] max_map_length is "
            f"{limit}. Return batches, or raise that limit."
        )
