import functools
from pathlib import Path

from windward.engine.dialects import choose, dialects_among
from windward.model.dialects import Dialect
from windward.runner import survey
from windward.scheduler import queries
from windward.sdk import runtime
from windward.store.database import Store


@functools.cache
def dialect_of(path: str) -> Dialect:
    """As the server would choose it, but with only the files beside it for neighbours."""
    settings, marks = runtime.settings(), survey.marks_of(path)
    if marks.decisive or settings.core.dialect:
        return choose(marks, settings.core.dialect, None, frozenset()).dialect
    if Store.exists(settings):
        with Store.open(settings) as store, store.read() as tx:
            if stored := queries.stored_files(tx).get(path):
                return stored
    neighbours = (survey.marks_if_clear(str(file)) for file in Path(path).parent.glob("*.py"))
    return choose(marks, None, None, dialects_among(neighbours)).dialect
