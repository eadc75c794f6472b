"""Run DAGs without a server: the test kit, `dags test`, `tasks test`, `dag.test()` and `dags simulate`.

Every run of pytest imports this package for its fixture, so the kit is imported only when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Event", "Fail", "Kit", "Return", "RunResult", "Skip", "TaskResult"]

if TYPE_CHECKING:
    from windward.testing.kit import Event, Fail, Kit, Return, RunResult, Skip, TaskResult
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("windward.testing.kit"), name)
