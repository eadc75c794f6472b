"""The chain of causes, reworded so that a page can give all of it in the reader's language and zone."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import reduce

from windward.model.phrases import Phrase
from windward.model.reasons import SENTENCES, Reason, Why
from windward.model.records import TaskInstance
from windward.model.waits import Covering, Watching
from windward.scheduler.reading.why import Cause
from windward.store import runs
from windward.web.pages.words import STATES
from windward.web.showing import masked
from windward.web.visit import Visit

_MOST_NAMED = 3
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+[+-]\d\d:\d\d")


def retold(visit: Visit, chain: list[Cause]) -> list[Cause]:
    return [
        replace(
            cause,
            text=(reworded(visit, cause.task) if cause.task else None) or _timed(cause.text),
            items=[_timed(item) for item in cause.items],
        )
        for cause in chain
    ]


def reworded(visit: Visit, task: TaskInstance) -> str | None:
    """A task's reason, if it is one that is stored with a part in English."""
    visible = visit.reason(task.reason)
    if visible and visible != task.reason:
        return visible.phrase
    match task.reason:
        case Reason(Why.ASLEEP, since=datetime() as since, until=datetime() as until):
            return Phrase(SENTENCES[Why.ASLEEP], detail=until - since)
        case Reason(Why.WATCHING):
            return _watching(visit, task)
    return None


def _watching(visit: Visit, task: TaskInstance) -> str | None:
    waits = (each for each in runs.waits(visit.tx, task.run) if (each.task_id, each.map_index) == task.key[1:])
    match next((each.awaited for each in waits), None):
        case Covering(dag_id=dag_id, start=start, end=end):
            return Phrase("waits for the runs of {dag} that cover {start} to {end}", dag=dag_id, start=start, end=end)
        case Watching() as wanted:
            states = [STATES.get(state, state) for state in wanted.allowed] or [""]
            phrase = Phrase(
                "waits for {subject} of {runs} to reach {states}",
                subject=_listed([f"{wanted.dag_id}.{task_id}" for task_id in wanted.task_ids] or [wanted.dag_id]),
                runs=_listed([*wanted.run_ids, *wanted.logical_dates]),
                states=reduce(lambda one, other: Phrase("{one} or {other}", one=one, other=other), states),
            )
            return masked(visit.masker, phrase)
    return None


def _listed(names: Sequence[object]) -> object:
    shown = reduce(lambda one, other: Phrase("{one}, {other}", one=one, other=other), names[:_MOST_NAMED] or [""])
    more = len(names) - _MOST_NAMED
    return Phrase("{names} and {count} more", names=shown, count=more) if more > 0 else shown


def _timed(text: str) -> str:
    """The command line gives logical dates as they are typed. On a page they are times like any other."""
    if isinstance(text, Phrase):
        values = {name: _timed(each) if isinstance(each, str) else each for name, each in text.values.items()}
        return Phrase(text.template, **values)
    return Phrase("{time}", time=datetime.fromisoformat(text)) if _ISO_TIME.fullmatch(text) else text
