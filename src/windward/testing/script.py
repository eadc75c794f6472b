"""The SDK's runtime in a process that Windward did not start: a script, a notebook or a test."""

import functools
from pathlib import Path
from typing import Any, TypeVar

from windward.engine.dialects import choose, dialects_among
from windward.model.dialects import Dialect
from windward.protocol.requests import Mask, Query, Question, SetVariable
from windward.runner import survey
from windward.scheduler import client, queries
from windward.scheduler.answers import answer
from windward.sdk import runtime
from windward.sdk.dag import DAG
from windward.sdk.instances import DagRun
from windward.store.database import Store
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
        assert isinstance(question, Mask | SetVariable), "only a running task has XComs to push"
        return None if isinstance(question, Mask) else client.send(self._store, runtime.settings(), question)  # type: ignore[return-value]

    def dialect_of(self, path: str) -> Dialect:
        return _dialect_of(path)

    def test(self, dag: DAG, **options: Any) -> DagRun:
        return run_dag(dag, **options)


@functools.cache
def _dialect_of(path: str) -> Dialect:
    """As the server would choose it, but with only the files beside it for neighbours."""
    settings, marks = runtime.settings(), survey.marks_of(path)
    if marks.decisive or settings.core.dialect:
        return choose(marks, settings.core.dialect, None, frozenset()).dialect
    if Store.exists(settings):
        with Store.open(settings) as store, store.read() as tx:
            if stored := queries.stored_files(tx).get(path):
                return stored
    neighbours = (survey.marks_if_clear(str(file)) for file in Path(path).parent.glob("*.py"))
    return choose(marks, None, None, dialects_among(neighbours)).dialect
