"""Trigger a run of another DAG: TriggerDagRunOperator."""

import json
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import Any

from windward.model.errors import NotFoundError, WindwardError
from windward.model.plans import Selection
from windward.model.states import RunState
from windward.model.waits import ExternalState, ExternalTaskWait
from windward.protocol.commands import ClearTaskInstances, TriggerDagRun
from windward.protocol.jobs import RunInfo
from windward.protocol.task_api import GetExternalState
from windward.sdk import dates, exceptions, parse_context, runtime
from windward.sdk.arguments import is_deferrable
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.exceptions import AirflowException, AirflowSkipException
from windward.sdk.execution.context import Context
from windward.sdk.execution.history import NO_DETAILS, find_outline, find_runs
from windward.sdk.parse_context import NOTSET
from windward.sdk.triggers import TaskSuspended


class DagIsPaused(AirflowException):
    """The DAG to trigger is paused, and `fail_when_dag_is_paused` is set."""

    def __init__(self, dag_id: str) -> None:
        super().__init__(f"DAG {dag_id!r} is paused. Unpause it, or drop fail_when_dag_is_paused.")
        self.dag_id = dag_id


class TriggerDagRunOperator(BaseOperator):
    """Triggers a run of another DAG, and can wait for it without a process.

    `poke_interval` has no effect: the scheduler wakes the task as soon as the run's state changes.
    With `durable`, in Airflow 3, a retry continues with the run that an earlier try triggered, unless that has failed.
    """

    #: The key in the task's state store under which it keeps the run that it has triggered.
    external_id_key = "triggered_run"
    template_fields: Collection[str] = (
        *("trigger_dag_id", "trigger_run_id", "logical_date", "conf"),
        *("wait_for_completion", "skip_when_already_exists"),
    )
    template_fields_renderers: Mapping[str, str] = {"conf": "py"}
    ui_color = "#ffefeb"

    def __init__(
        self,
        *,
        trigger_dag_id: str,
        trigger_run_id: str | None = None,
        conf: Any = None,
        logical_date: str | datetime | None = NOTSET,
        execution_date: str | datetime | None = None,
        run_after: str | datetime | None = None,
        note: str | None = None,
        reset_dag_run: bool = False,
        skip_when_already_exists: bool = False,
        fail_when_dag_is_paused: bool = False,
        wait_for_completion: bool = False,
        allowed_states: Iterable[str] | None = None,
        failed_states: Iterable[str] | None = None,
        deferrable: bool | None = None,
        poke_interval: float = 60,
        openlineage_inject_parent_info: bool = True,
        durable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if execution_date is not None and "execution_date" not in self.default_args:
            parse_context.record_airflow2_usage("execution_date=", "Write logical_date=")
        self.trigger_dag_id = trigger_dag_id
        self.trigger_run_id = trigger_run_id
        self.conf = conf
        self.logical_date = execution_date or logical_date
        self.run_after = run_after
        self.note = note
        self.reset_dag_run = reset_dag_run
        self.skip_when_already_exists = skip_when_already_exists
        self.fail_when_dag_is_paused = fail_when_dag_is_paused
        self.openlineage_inject_parent_info = openlineage_inject_parent_info
        self.durable = True if durable is None else durable
        self.wait_for_completion = wait_for_completion
        self.allowed_states = [RunState(state) for state in allowed_states or ["success"]]
        self.failed_states = [RunState(state) for state in (["failed"] if failed_states is None else failed_states)]
        self.deferrable = is_deferrable(deferrable)
        self.poke_interval = poke_interval

    def execute(self, context: Context) -> None:
        run = self._trigger(context)
        context["ti"].xcom_push("trigger_run_id", run.run_id)
        if run.logical_date and context["dag_run"].info.dialect.rules.legacy_context:
            context["ti"].xcom_push("trigger_logical_date_iso", run.logical_date.isoformat())
        self.log.info("Triggered %s, run %s", run.dag_id, run.run_id)
        if _is_true(self.wait_for_completion):
            self.execute_complete(context, dag_id=run.dag_id, run_id=run.run_id)

    def execute_complete(
        self, context: Context, *, dag_id: str, run_id: str, event: Any = None, states: list[list[str]] | None = None
    ) -> None:
        # A subclass's `execute` may have changed the states, and the process that resumes has a new operator.
        states = states or [list(map(str, given)) for given in (self.allowed_states, self.failed_states)]
        allowed, failed = map(tuple, states)
        wait = ExternalTaskWait(dag_id=dag_id, run_ids=(run_id,), allowed=allowed, failed=failed)
        state = runtime.ask(GetExternalState(wait))
        if not state:
            kwargs = {"dag_id": dag_id, "run_id": run_id, "states": states}
            raise TaskSuspended(wait, holds_slots=not self.deferrable, method="execute_complete", kwargs=kwargs)
        if state is ExternalState.FAILED:
            raise AirflowException(f"Run {run_id} of DAG {dag_id} ended in one of failed_states.")

    def _trigger(self, context: Context) -> RunInfo:
        """Create the run and return it, or return an existing run with the same id or logical date."""
        dag_id = str.__str__(self.trigger_dag_id)
        run_id = str(self.trigger_run_id) if self.trigger_run_id else None
        date = self._date_to_trigger(context)
        outline = find_outline(dag_id, self.dag_id)
        is_hidden = bool(outline and outline.hidden)
        if outline and outline.paused and self.fail_when_dag_is_paused:
            raise DagIsPaused(dag_id)
        if outline and outline.paused and not is_hidden:
            self.log.warning("DAG %r is paused, so its run waits for `windward dags unpause`.", dag_id)
        existing, earlier = _find_run(dag_id, run_id, date), self._run_of_earlier_try(context)
        if earlier and not (self.reset_dag_run and existing and existing.run_id == earlier.run_id):
            self.log.info("An earlier try has triggered the run, so this one continues with it.")
            return earlier
        if existing:
            run = self._handle_existing_run(existing, is_hidden)
            self._remember_run(context, run.run_id, None)
            return run
        # This comes first, so that a try which is killed just after the trigger leaves no run that a retry misses.
        self._remember_run(context, run_id, date)
        command = TriggerDagRun(
            dag_id=dag_id,
            run_id=run_id,
            logical_date=date,
            conf=encode_conf(self.conf),
            keep_microseconds=True,
            run_after=dates.to_stdlib_utc(self.run_after or None),
            note=self.note,
        )
        try:
            run = runtime.ask(command)
        except NotFoundError:  # Its message may suggest the name of a hidden DAG.
            raise exceptions.DagNotFound(f"There is no DAG {dag_id!r}. `windward dags list` shows them all.") from None
        except WindwardError as error:
            message = f"DAG {dag_id!r} was not triggered. {NO_DETAILS}" if is_hidden else str(error)
            raise AirflowException(message) from None
        if not run_id and not date:
            self._remember_run(context, run.run_id, None)
        return run

    def _date_to_trigger(self, context: Context) -> datetime | None:
        """Return the new run's logical date: the given one, or else now. In Airflow 3 it may have none."""
        if self.logical_date is not NOTSET and self.logical_date:
            return dates.to_stdlib_utc(self.logical_date)
        wants_none = self.logical_date is None and not context["dag_run"].info.dialect.rules.always_has_logical_date
        return None if wants_none or self.run_after else dates.to_stdlib_utc(dates.utcnow())

    def _remember_run(self, context: Context, run_id: str | None, date: datetime | None) -> None:
        """Store what identifies the run of this try, if a retry may need it."""
        store = context.get("task_state_store")
        if self.durable and store and context["ti"].is_eligible_to_retry():
            run = {"dag_id": str.__str__(self.trigger_dag_id), "run_id": run_id, "date": date and date.isoformat()}
            store.set(self.external_id_key, run)

    def _run_of_earlier_try(self, context: Context) -> RunInfo | None:
        """Return the run that an earlier try triggered, if this try should continue with it."""
        store, ti = context.get("task_state_store"), context["ti"]
        if not self.durable or not store or ti.try_number <= 1:
            return None
        if ti.try_number <= ti.max_tries - self.retries + 1:  # The first try after a clear triggers again.
            store.delete(self.external_id_key)
            return None
        stored = store.get(self.external_id_key)
        if not stored or stored["dag_id"] != self.trigger_dag_id:
            return None
        run = _find_run(stored["dag_id"], stored["run_id"], stored["date"] and datetime.fromisoformat(stored["date"]))
        has_failed = run and _is_true(self.wait_for_completion) and run.state in self.failed_states
        return None if has_failed else run

    def _handle_existing_run(self, run: RunInfo, is_hidden: bool) -> RunInfo:
        if self.reset_dag_run:
            runtime.ask(ClearTaskInstances(Selection(dag_id=run.dag_id, run_ids=[run.run_id])))
            return run
        name = "that run" if is_hidden else f"the run {run.run_id}"
        message = f"DAG {run.dag_id!r} already has {name}."
        if _is_true(self.skip_when_already_exists):
            raise AirflowSkipException(message)
        raise exceptions.DagRunAlreadyExists(f"{message} Set reset_dag_run=True to run it again.")


def encode_conf(given: Any) -> bytes:
    """Return an operator's `conf`, which is a dict or its JSON, as JSON."""
    try:
        conf = json.loads(given) if isinstance(given, str) else given or {}
        if isinstance(conf, Mapping):
            return json.dumps(dict(conf)).encode()
    except (TypeError, ValueError) as error:
        raise AirflowException(f"conf must be plain JSON: {error}.") from None
    raise AirflowException(f"conf is a {type(conf).__name__}. Use a dict.")


def _find_run(dag_id: str, run_id: str | None, date: datetime | None) -> RunInfo | None:
    """Return the DAG's run that has this id, or else this logical date."""
    found = find_runs(dag_id, run_id) if run_id else []
    if date and not found:
        found = find_runs(dag_id, logical_dates=date)
    return found[0] if found else None


def _is_true(flag: object) -> bool:
    """Interpret a templated flag, which may have been rendered as a string such as "False"."""
    return flag.strip().lower() not in ("", "false", "0", "none") if isinstance(flag, str) else bool(flag)
