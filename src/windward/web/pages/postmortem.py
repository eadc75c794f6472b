"""What there is to know about a failure: where in the code, since when, and what has changed."""

import contextlib
import textwrap
from dataclasses import dataclass

from windward.model.access import Right
from windward.model.errors import WindwardError, nearest
from windward.model.failures import STOPPED, Failure
from windward.model.records import Attempt, Dag, Run, TaskKey
from windward.model.states import TaskState
from windward.store import summaries, vault
from windward.web import sources
from windward.web.visit import Visit

RUNS_SEARCHED = 200
_FAILURES_SEARCHED = 5000
_LINES_BEFORE, _LINES_AFTER = 3, 1


@dataclass(frozen=True)
class History:
    #: The first earlier run that had this error, with the map index that had it.
    began: tuple[Run, int] | None
    #: How many runs have had it, this one too.
    count: int
    #: How many earlier runs were searched, unless that was all of them.
    searched: int | None


@dataclass(frozen=True)
class Postmortem:
    failure: Failure
    #: The user's innermost frame, in the code that the attempt ran: its file, and numbered lines.
    path: str
    lines: list[tuple[int, str]]
    #: None if the try was stopped, and did not fail by itself.
    history: History | None
    #: The versions of the last success and of this attempt, if they differ.
    changed: tuple[int, int] | None
    is_same_code: bool
    #: For a missing connection or Variable.
    nearest: str


def of(visit: Visit, dag: Dag, run: Run, attempt: Attempt, failure: Failure) -> Postmortem:
    key = TaskKey(run.id, attempt.task_id, attempt.map_index)
    endings = summaries.earlier_attempts(visit.tx, run, key, RUNS_SEARCHED)
    good = next((each for each in endings if each[1].state is TaskState.SUCCESS), None)
    now, then = sources.version_of(visit, run, attempt), sources.version_of(visit, *good) if good else None
    same = bool(good and attempt.code_version and good[1].code_version == attempt.code_version)
    return Postmortem(
        failure=failure.masked(visit.masker.mask),
        path=sources.short_path(visit, failure.frames[0].path) if failure.frames else "",
        lines=_lines(visit, dag, run, attempt, failure),
        history=None
        if attempt.state is TaskState.RESTARTING or failure.kind == STOPPED
        else _history(visit, run, attempt.task_id, failure),
        changed=(then.number, now.number) if then and now and then.version != now.version else None,
        is_same_code=same,
        nearest=_nearest(visit, *failure.missing) if failure.missing and visit.may(Right.OPERATE) else "",
    )


def _history(visit: Visit, run: Run, task_id: str, failure: Failure) -> History:
    found = summaries.before(visit.tx, run.dag_id, run, RUNS_SEARCHED + 2)[:-1]
    earlier = found[-RUNS_SEARCHED:]
    failures = summaries.earlier_failures(visit.tx, [each.id for each in earlier], task_id, _FAILURES_SEARCHED)
    alike = {key: index for key, index, other in failures if other.likeness == failure.likeness}
    began = next(((each, alike[each.id]) for each in earlier if each.id in alike), None)
    return History(began, len(alike) + 1, RUNS_SEARCHED if len(found) > RUNS_SEARCHED else None)


def _lines(visit: Visit, dag: Dag, run: Run, attempt: Attempt, failure: Failure) -> list[tuple[int, str]]:
    if not failure.frames:
        return []
    frame, version, text = failure.frames[0], sources.version_of(visit, run, attempt), ""
    if version and version.version == attempt.code_version:
        with contextlib.suppress(WindwardError):  # It has been cleaned away, or is not for this user.
            text = sources.of(visit, dag, version, only=frame.path).get(frame.path, "")
    first = max(frame.line - _LINES_BEFORE, 1)
    around = "\n".join(line[:500] for line in text.split("\n")[first - 1 : frame.line + _LINES_AFTER]).rstrip()
    if not around:
        return [(frame.line, visit.masker.mask(frame.source))]
    return list(enumerate(textwrap.dedent(around).split("\n"), first))


def _nearest(visit: Visit, kind: str, name: str) -> str:
    known = vault.connection_ids(visit.tx) if kind == "connection" else vault.variable_keys(visit.tx)
    return nearest(name, known) or ""
