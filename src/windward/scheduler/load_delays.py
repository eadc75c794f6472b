"""Keeps the runs that fall due while a DAG waits for its file to load.

Without catch-up a schedule skips to its latest run. That is meant for a DAG that was paused or broken, or a server that
was down, and must not drop runs because one load was slow or had to be retried.
"""

from datetime import timedelta

from windward import timetables
from windward.model.reasons import Failure
from windward.model.records import Dag
from windward.model.schedules import Interval
from windward.scheduler.state import LoadDelay
from windward.scheduler.step import Step
from windward.worker.supervisor.supervisor import IMPORT_TIMEOUT

#: A file that has not loaded for longer than this counts as broken.
MAX_DELAY = timedelta(hours=1)


def load_requested(step: Step, dag: Dag) -> None:
    """Note that a due run waits for a load. A delay whose runs are still being made is not extended."""
    step.state.load_delays.setdefault(dag.dag_id, LoadDelay(step.now))


def load_failed(step: Step, dag: Dag) -> None:
    if not dag.paused:
        step.state.load_delays.setdefault(dag.dag_id, LoadDelay(step.now)).until = None


def load_succeeded(step: Step, dag: Dag, last_error: Failure | None, *, was_edited: bool) -> None:
    """End the delay. If it took an edit to mend the file, it was broken, and the DAG's `catchup` decides."""
    delay = step.state.load_delays.get(dag.dag_id)
    if not delay or delay.until:
        return
    if was_edited and last_error and last_error.kind != IMPORT_TIMEOUT:
        forget(step, dag)
    else:
        delay.until = step.now


def forget(step: Step, dag: Dag) -> None:
    step.state.load_delays.pop(dag.dag_id, None)


def next_delayed(step: Step, dag: Dag) -> Interval | None:
    """Return the next run that fell due during the DAG's delay, if one is left."""
    timing, last = dag.spec.timing, dag.last_interval
    delay = step.state.load_delays.get(dag.dag_id)
    if not delay or not delay.until:
        return None
    if timetables.is_periodic(timing.schedule) and delay.until - delay.since <= MAX_DELAY:
        interval = timetables.next_run(timing, last, max(delay.since, last.due) if last else delay.since)
        if interval and interval.due <= delay.until:
            return interval
    forget(step, dag)
    return None
