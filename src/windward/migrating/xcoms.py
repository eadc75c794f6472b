"""The XComs of some runs, one at a time, since each can be large."""

from collections.abc import Iterator, Mapping

from windward.migrating import cells, pickles, tagged, tasks
from windward.migrating.arrivals import Arrival, title_of
from windward.migrating.job import Job
from windward.migrating.source import Row
from windward.model.ids import digest
from windward.model.records import TaskInstance, secrets_held
from windward.model.spec import SKIP_KEY
from windward.model.states import ACTIVE, TaskState
from windward.protocol.requests import MAX_XCOM_BYTES, MAX_XCOM_KEY_LENGTH
from windward.scheduler.reading import graphs
from windward.sdk.xcom_arg import RETURN_KEY
from windward.secrets.masking import Masker, secrets_of_xcom
from windward.store import xcoms

_BATCH_ROWS, _BATCH_BYTES = 2000, 4 << 20


def look_at(job: Job, arrivals: Mapping[int, Arrival]) -> None:
    """Enough to tell whether they have changed, and in which order they were pushed."""
    for row in job.source.xcoms(list(arrivals)):
        value = digest(row.value if isinstance(row.value, bytes) else str(row.value))
        arrivals[row.dag_run_id].xcom_rows.append((str(row.timestamp), row.task_id, row.map_index, row.key, value))


def take(job: Job, arrivals: Mapping[int, Arrival]) -> None:
    """Their runs are stored, but not yet their tasks, which get their lengths and choices from here."""
    batch, size = list[xcoms.New](), 0
    for new in _converted(job, arrivals):
        batch.append(new)
        if (size := size + len(new.value)) > _BATCH_BYTES or len(batch) == _BATCH_ROWS:
            _store(job, batch)
            batch, size = [], 0
    _store(job, batch)


def _converted(job: Job, arrivals: Mapping[int, Arrival]) -> Iterator[xcoms.New]:
    owners = {(key, *task.key[1:]): task for key, each in arrivals.items() for task in each.tasks}
    serials = {
        (key, *row[1:4]): job.step.state.counters.next_id()
        for key, each in arrivals.items()
        for row in sorted(each.xcom_rows, key=lambda row: row[0])
    }
    for row in job.source.xcoms([key for key, each in arrivals.items() if each.xcom_rows]):
        arrival, task = arrivals[row.dag_run_id], owners.get((row.dag_run_id, row.task_id, row.map_index))
        try:
            if task and (value := _value(job, arrival, task, row)) is not None:
                key, serial = cells.name(row.key, "key", MAX_XCOM_KEY_LENGTH), serials[tuple(row[:4])]
                secrets = [*secrets_of_xcom(key, value, job.step.settings.core.sensitive_var_conn_names)]
                secrets += Masker(secrets_held(arrival.run.conf)).found_in(b"%s\n%s" % (key.encode(), value))
                yield xcoms.New(task.key, key, value, serial, cells.moment(row.timestamp, "timestamp"), secrets)
                arrival.serials.append(serial)
        except cells.UnreadableError as error:
            run = title_of(arrival.run).replace("Run", "run", 1)
            job.cannot_read(f"XCom {row.key!r} of task {row.task_id!r} in {run}", error)


def _value(job: Job, arrival: Arrival, task: TaskInstance, row: Row) -> bytes | None:
    if pickles.is_pickle(row.value):
        job.report.skip("pickled XComs")
        if arrival.run.state in ACTIVE:
            job.report.notes.append(
                f"{title_of(arrival.run)} is unfinished, and comes without the pickled XCom {row.key!r} "
                f"of task {row.task_id!r}. Let Airflow finish it, or clear that task after the cut-over."
            )
        return None
    document = cells.document(row.value, "value")
    value, length, is_whole = tagged.translated(document)
    if len(value) > MAX_XCOM_BYTES:
        job.report.skip("XComs over 256 MiB")
        return None
    job.report.skip("classes of XComs that cannot be rebuilt, whose values come as plain JSON", not is_whole)
    if task.state is TaskState.SUCCESS and row.key == RETURN_KEY and task.result_length is None:
        task.result_length = length
    elif task.state is TaskState.SUCCESS and row.key == SKIP_KEY:
        tasks.rule_out(task, graphs.named(job.step.tx, arrival.run.graph), document)
    return value


def _store(job: Job, batch: list[xcoms.New]) -> None:
    # One search of the whole batch, since there can be hundreds of secrets and few values hold any.
    present = Masker(job.step.secrets_in(b"\n".join(new.value for new in batch)))
    xcoms.add_all(
        job.step.tx, [new._replace(secrets=sorted({*new.secrets, *present.found_in(new.value)})) for new in batch]
    )
