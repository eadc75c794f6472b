"""Runs DAGs without a server: the test kit, `dags test`, `tasks test`, `dag.test()` and `dags simulate`.

Every run of pytest imports this package for its fixture, so each name is imported only when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from windward.testing.kit.kit import Kit
    from windward.testing.kit.replacements import Fail, Return, Skip
    from windward.testing.kit.results import Event, RunResult, TaskResult
else:
    _HOMES = {
        "Kit": "kit",
        **dict.fromkeys(("Fail", "Return", "Skip"), "replacements"),
        **dict.fromkeys(("Event", "RunResult", "TaskResult"), "results"),
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.kit.{_HOMES[name]}"), name)


__all__ = ["Event", "Fail", "Kit", "Return", "RunResult", "Skip", "TaskResult"]
