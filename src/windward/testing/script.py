"""The SDK's runtime in a process that Windward did not start: a script, a notebook or a test."""

import functools
from typing import Any, TypeVar

from windward.model.dialects import Dialect
from windward.protocol.requests import Mask, Query, Question, Redact, Reply
from windward.scheduler import client
from windward.scheduler.reading.answers import answer
from windward.sdk import runtime
from windward.sdk.dag import DAG
from windward.sdk.instances import DagRun
from windward.store.database import Store
from windward.testing import masking
from windward.testing.dialects import dialect_of
from windward.testing.trial import run_dag

T = TypeVar("T")


class ScriptRuntime:
    def __init__(self) -> None:
        self._masker = masking.new_masker()

    @functools.cached_property
    def _store(self) -> Store:
        return Store.open(runtime.settings())

    def ask(self, question: Question[T]) -> T:
        value: T = self._reply_to(question).unwrap(question.reply_type)
        return value

    def _reply_to(self, question: Any) -> Reply:
        if isinstance(question, Mask | Redact):
            return masking.reply_to(question, self._masker)
        if isinstance(question, Query):
            return answer(self._store, question)
        return Reply.of(client.send(self._store, runtime.settings(), question))

    def dialect_of(self, path: str) -> Dialect:
        return dialect_of(path)

    def test(self, dag: DAG, **options: Any) -> DagRun:
        return run_dag(dag, **options)
