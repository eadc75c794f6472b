"""The SDK's runtime in a process that Windward did not start: a script, a notebook or a test."""

import functools
from typing import Any, TypeVar

from windward import client
from windward.model.dialects import Dialect
from windward.protocol.task_api import MaskSecrets, MaskText, Query, Reply, Request
from windward.queries.task_api import answer
from windward.sdk import runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.execution.instances import DagRun
from windward.store.db.database import Store
from windward.testing import output
from windward.testing.dag_files import dialect_of
from windward.testing.dag_test import run_dag

T = TypeVar("T")


class ScriptRuntime:
    def __init__(self) -> None:
        self._masker = output.new_masker()

    @functools.cached_property
    def _store(self) -> Store:
        return Store.open(runtime.settings())

    def ask(self, question: Request[T]) -> T:
        value: T = self._reply_to(question).unwrap(question.reply_type)
        return value

    def _reply_to(self, question: Any) -> Reply:
        if isinstance(question, MaskSecrets | MaskText):
            return output.answer_mask_request(question, self._masker)
        if isinstance(question, Query):
            return answer(self._store, question)
        return Reply.of(client.send(self._store, runtime.settings(), question))

    def dialect_of(self, path: str) -> Dialect:
        return dialect_of(path)

    def test(self, dag: DAG, **options: Any) -> DagRun:
        return run_dag(dag, **options)
