"""The runs that some filters match. The table of runs and the actions on all of its matches both ask here."""

from dataclasses import dataclass

from windward.model.ids import digest
from windward.model.states import RunState, RunType
from windward.store import backfills, listings, summaries
from windward.store.search import Is, Search
from windward.store.summaries import Failed
from windward.web.pages.view import View
from windward.web.visit import ANY

FILTERS = ("state", "type", "from", "to", "q", "error", "backfill", "backfill_state")
#: Errors are grouped over the latest failed runs.
MOST_GROUPED = 10_000


@dataclass
class SameError:
    name: str
    #: Of the latest run.
    example: Failed
    dag_id: str
    run_id: str
    keys: list[int]


def search_of(view: View, dag_id: str = ANY, *, by_error: bool = True, timed_by: str = "date") -> Search:
    form, (start, end) = view.form, view.form.dates()
    state, kind = form.choice("state", ["", *RunState]), form.choice("type", ["", *RunType])
    search = view.visit.within(Search(), dag_id)
    for field, how, value in (
        ("state", Is.EQUAL, state),
        ("run_type", Is.EQUAL, kind),
        (timed_by, Is.GTE, start),
        (timed_by, Is.LTE, end),
        ("names", Is.LIKE, form.text("q")[:250]),
    ):
        search = search.where(field, how, value) if value else search
    if backfill_id := form.number("backfill"):
        search = search.where("run", Is.AMONG, _runs_of_backfill(view, backfill_id))
    if by_error and form.text("error"):
        keys = [key for each in errors_in(view, search) if each.name == form.text("error") for key in each.keys]
        search = search.where("run", Is.AMONG, keys)
    return search


def errors_in(view: View, search: Search) -> list[SameError]:
    """The commonest first. An error is one kind of exception from one line of one task."""
    failed = listings.run_names(
        view.visit.tx, Search(search.where("state", Is.EQUAL, RunState.FAILED).tests, limit=MOST_GROUPED)
    )
    failures = summaries.first_failures(view.visit.tx, [key for key, _, _ in failed])
    groups: dict[object, SameError] = {}
    for key, dag_id, run_id in failed:
        if first := failures.get(key):
            likeness = (dag_id, first.task_id, first.failure and first.failure.likeness)
            if likeness not in groups:
                groups[likeness] = SameError(digest(repr(likeness))[:12], first, dag_id, run_id, [])
            groups[likeness].keys.append(key)
    return sorted(groups.values(), key=lambda each: -len(each.keys))


def _runs_of_backfill(view: View, key: int) -> list[int]:
    """Return the runs that a backfill counts. `backfill_state` is their state in it, whatever has run them since."""
    backfill = backfills.by_id(view.visit.tx, key)
    date_state = view.form.choice("backfill_state", ["", "running", "success", "failed"])
    return backfills.run_keys(view.visit.tx, backfill, date_state) if backfill else []
