from collections.abc import Sequence
from typing import Any


class BaseOperatorLink:
    """A link from a task to a page elsewhere, such as the job that it started."""

    name: str
    operators: Sequence[type] = ()

    @property
    def xcom_key(self) -> str:
        return f"_link_{type(self).__name__}"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        raise NotImplementedError(f"{type(self).__name__} must define get_link(self, operator, *, ti_key).")
