"""The base class of `DagRun` and `TaskInstance`, which in Airflow are database or pydantic models."""

import json
from collections.abc import Container
from datetime import datetime
from typing import Any, NoReturn

from windward.sdk.logs import LoggingMixin


class _NoColumns(type):
    """A metaclass that explains the error when code uses the class as a database model, as in `DagRun.state`."""

    def __getattr__(cls, name: str) -> NoReturn:
        raise AttributeError(
            f"{cls.__name__}.{name} does not exist: it is not a database table here, and has no columns to query. "
            "Read with DagRun.find and dag_run.get_task_instances"
        )


class Model(LoggingMixin, metaclass=_NoColumns):
    """The base of runs and task instances, which Airflow 3 lets code dump like any pydantic model."""

    _dumped_fields: tuple[str, ...] = ()

    def model_dump(
        self,
        *,
        mode: str = "python",
        include: Container[str] | None = None,
        exclude: Container[str] = (),
        exclude_none: bool = False,
    ) -> dict[str, Any]:
        wanted = (name for name in self._dumped_fields if (include is None or name in include) and name not in exclude)
        fields = {name: getattr(self, name) for name in wanted}
        if exclude_none:
            fields = {name: value for name, value in fields.items() if value is not None}
        return json.loads(json.dumps(fields, default=_to_text)) if mode == "json" else fields

    def model_dump_json(self, *, indent: int | None = None, **options: Any) -> str:
        return json.dumps(self.model_dump(mode="json", **options), indent=indent, ensure_ascii=False)


def _to_text(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)
