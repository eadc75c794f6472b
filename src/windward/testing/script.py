"""The SDK's runtime in a process that Windward did not start: a script, a notebook or a test."""

import functools
from typing import Any, TypeVar

from windward.model.dialects import Dialect
from windward.protocol.requests import Mask, Query, Question
from windward.scheduler import client
from windward.scheduler.answers import answer
from windward.sdk import runtime
from windward.sdk.dag import DAG
from windward.sdk.instances import DagRun
from windward.store.database import Store
from windward.testing.dialects import dialect_of
from windward.testing.trial import run_dag

T = TypeVar("T")


class ScriptRuntime:
    @functools.cached_property
    def _store(self) -> Store:
        return Store.open(runtime.settings())

    def ask(self, question: Question[T]) -> T:
        if isinstance(question, Query):
            found: T = answer(self._store, question).open(question.answer)
            return found
        return None if isinstance(question, Mask) else client.send(self._store, runtime.settings(), question)  # type: ignore[return-value]

    def dialect_of(self, path: str) -> Dialect:
        return dialect_of(path)

    def test(self, dag: DAG, **options: Any) -> DagRun:
        return run_dag(dag, **options)
