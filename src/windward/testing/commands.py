"""`dags test` and `tasks test`, once the command line has found the DAG's file."""

import json
import pdb
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from windward.model.errors import NotFoundError, WindwardError
from windward.model.records import Dag, Run
from windward.model.states import RunState
from windward.protocol.commands import Trigger
from windward.protocol.reports import Field
from windward.runner import rendering
from windward.runner.failures import log_failure
from windward.runner.loading import find_dag
from windward.scheduler.reading.infos import run_info
from windward.sdk import authoring, exceptions
from windward.sdk.authoring import Reading
from windward.sdk.connections import Connection
from windward.sdk.dag import DAG
from windward.sdk.describing import describe
from windward.testing.exits import Exited
from windward.testing.trial import run_one, run_whole, trial


def try_dag(stored: Dag, date: datetime | None, conf: bytes, mark_success: re.Pattern[str] | None) -> bool:
    with trial() as box:
        dag = _load(stored)
        return run_whole(box, dag, describe(dag), date, conf, mark_success).state is RunState.SUCCESS


def try_task(
    stored: Dag,
    task_id: str,
    date: datetime | None,
    earlier: Run | None,
    *,
    params: Mapping[str, Any],
    dry_run: bool,
    post_mortem: bool,
    map_index: int = -1,
    fields: dict[str, Field] | None = None,
) -> bool:
    """A dry run prints the templated fields, or puts them into `fields`."""

    def show(rendered: Any) -> None:
        if fields is None:
            return _show_fields(rendered)
        for name, each in rendering.fields_of(rendered, templates).items():
            fields[name] = Field(box.masker.mask(each.template), box.masker.mask(each.rendered))
        return None

    with trial() as box:
        dag = _load(stored)
        try:
            task = dag.get_task(task_id)
        except exceptions.TaskNotFound as error:
            raise NotFoundError(str(error)) from None
        if dry_run:
            templates = rendering.templates_of(task)
            task.execute = lambda context: show(context["task"])  # type: ignore[method-assign]
            task.on_execute_callback = task.on_success_callback = task.on_failure_callback = None
            task.pre_execute = task.post_execute = lambda *_: None  # type: ignore[method-assign]
        if post_mortem:
            task.on_failure_callback = lambda context: pdb.post_mortem(context["exception"].__traceback__)
        trigger = Trigger(
            dag_id=dag.dag_id,
            logical_date=earlier.logical_date if earlier else date,
            conf=json.dumps({**(earlier.conf if earlier else {}), **params}).encode(),
        )
        if earlier:
            box.masker.add(run_info(earlier).secrets)
        return run_one(box, dag, task_id, trigger, earlier, map_index).state is RunState.SUCCESS


def try_connection(conn_id: str) -> tuple[bool, str]:
    """Whether it works, and what its hook says."""
    with trial() as box:
        try:
            works, message = Connection.get(conn_id).test_connection()
        except exceptions.AirflowNotFoundException as error:
            raise NotFoundError(str(error)) from None
        return works, box.masker.mask(message)


def _load(stored: Dag) -> DAG:
    with authoring.within(Reading(stored.path, stored.spec.dialect)) as reading:
        try:
            dag = find_dag(reading, stored.dag_id)
            describe(dag)
        except (Exception, SystemExit, Exited) as error:
            log_failure("The DAG file does not load", error)
            raise WindwardError(f"DAG {stored.dag_id!r} was not tested.") from None
    return dag


def _show_fields(task: Any) -> None:
    for name in task.template_fields:
        print(f"{name}: {getattr(task, name)}")
