"""Runs and describes a made-up DAG a few times in a warm parent.

The first calls of any code fill caches and specialise its bytecode. Done here, that is done once, on shared pages,
rather than in every task's process.
"""

import importlib.util
import logging
import socket
from datetime import UTC, datetime

import msgspec

from windward.model.dialects import Dialect
from windward.model.params import schema_problem
from windward.operators.decorators import task
from windward.operators.python import PythonOperator
from windward.protocol import frames
from windward.protocol.jobs import RunTask
from windward.protocol.reports import Finished
from windward.runner import sources
from windward.runner.attempt import run_task
from windward.runner.user_files import search_path
from windward.sdk import authoring
from windward.sdk.dag import DAG
from windward.sdk.describing import describe

ROUNDS = 6
_DATE = datetime(2024, 1, 1, tzinfo=UTC)


class _Silent:
    def tell(self, news: object) -> None:
        frames.pack(news)

    def settle(self, result: Finished) -> None:
        pass


def rehearse() -> None:
    logging.disable()
    for dialect in [*Dialect] * ROUNDS:
        with authoring.within(authoring.Reading(__file__, dialect, wanted=("rehearsal", ""))):
            with DAG("rehearsal", schedule="@daily", start_date=datetime(2024, 1, 1)) as dag:
                first = PythonOperator(task_id="first", python_callable=_echo, op_args=["{{ logical_date | ds }}"])
                first >> task(_echo)(1)
            for task_id in dag.task_ids:
                frames.pack(run_task(_job(task_id, dialect), dag, _Silent()))
            frames.pack(describe(dag))
        search_path(__file__)
        sources.snapshot()
        socket.gethostname()
    logging.disable(logging.NOTSET)
    _preload_param_validation()


def _preload_param_validation() -> None:
    """Import jsonschema, which each task of a DAG with typed Params would otherwise import for itself."""
    # jsonschema imports this optional package, which compiles a grammar. That would delay the first task of any DAG.
    if not importlib.util.find_spec("rfc3987_syntax"):
        schema_problem(1, {"type": "integer", "minimum": 0})


def _echo(value: object, ds: str | None = None) -> object:
    return {"value": value}


def _job(task_id: str, dialect: Dialect) -> RunTask:
    dates = dict.fromkeys(("logical_date", "interval_start", "interval_end", "run_after", "queued_at"), _DATE)
    run = {
        "dag_id": "rehearsal",
        "run_id": "",
        "run_type": "scheduled",
        "dialect": dialect,
        "state": "running",
        **dates,
    }
    task = {"task_id": task_id, "try_number": 1, "max_tries": 0}
    fields = {"id": "", "code": {"path": __file__}, "log": "", "run": run, "task": task}
    return msgspec.msgpack.decode(msgspec.msgpack.encode(fields), type=RunTask)
