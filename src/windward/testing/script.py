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
from windward.testing import in_process
from windward.testing.dag_test import run_dag
from windward.testing.in_process import dialect_of

T = TypeVar("T")


class ScriptRuntime:
    """Reads from the home's database, and sends changes to its scheduler as the CLI does."""

    def __init__(self) -> None:
        self._masker = in_process.new_masker()

    @functools.cached_property
    def _store(self) -> Store:
        return Store.open(runtime.settings())

    def ask(self, request: Request[T]) -> T:
        value: T = self._reply_to(request).unwrap(request.reply_type)
        return value

    def _reply_to(self, request: Any) -> Reply:
        if isinstance(request, MaskSecrets | MaskText):
            return in_process.answer_mask_request(request, self._masker)
        if isinstance(request, Query):
            return answer(self._store, request)
        return Reply.of(client.send(self._store, runtime.settings(), request))

    def dialect_of(self, path: str) -> Dialect:
        return dialect_of(path)

    def test(self, dag: DAG, **options: Any) -> DagRun:
        return run_dag(dag, **options)
