import functools
from collections.abc import Mapping
from pathlib import Path

from windward.engine.dialects import Choice, choose, dialects_among
from windward.model.dialects import Dialect, Marks
from windward.runner import survey
from windward.scheduler.reading import queries
from windward.sdk import runtime
from windward.store.database import Store


@functools.cache
def dialect_of(path: str) -> Dialect:
    """As the server would choose it, but with only the files beside it for neighbours."""
    settings, marks = runtime.settings(), survey.marks_of(path)
    if marks.decisive or settings.core.dialect:
        return choose(marks, settings.core.dialect, None, frozenset()).dialect
    if stored := stored_dialects().get(path):
        return stored
    neighbours = (survey.marks_if_clear(str(file)) for file in Path(path).parent.glob("*.py"))
    return choose(marks, None, None, dialects_among(neighbours)).dialect


def dialect_among(marks: Marks, stored: Dialect | None, neighbours: frozenset[Dialect]) -> Dialect:
    return choose(marks, runtime.settings().core.dialect, Choice(stored, "") if stored else None, neighbours).dialect


def stored_dialects() -> Mapping[str, Dialect | None]:
    """By file."""
    if not Store.exists(settings := runtime.settings()):
        return {}
    with Store.open(settings) as store, store.read() as tx:
        return queries.stored_files(tx)
