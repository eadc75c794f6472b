"""The cells of the grid and the tree. There are thousands to a page, so they are joined here, not in a template."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

from markupsafe import Markup, escape

from windward.model.states import TaskState
from windward.store import summaries
from windward.store.summaries import Counts
from windward.web.pages.columns import Column
from windward.web.pages.counts import in_order, in_words, stack
from windward.web.pages.focus import Focus, selecting
from windward.web.pages.outline import Folding, Line
from windward.web.pages.view import View
from windward.web.pages.words import STATES

_NOT_RUN = (TaskState.NONE, TaskState.UPSTREAM_FAILED, TaskState.SKIPPED, TaskState.REMOVED)
#: The least part of a mixed cell that its worst state fills, however few instances have it.
_FAILED_SHARE, _WORST_SHARE = 0.8, 0.5


class _Look(NamedTuple):
    styles: str
    #: Its state, in words.
    said: str
    content: str = ""
    #: Whether the words are needed on hover too, since they hold counts.
    is_counted: bool = False


class Cells:
    def __init__(
        self, view: View, focus: Focus, folding: Folding, columns: Sequence[Column], lines: Sequence[Line]
    ) -> None:
        self._view, self._focus, self._folding = view, focus, folding
        self._selected = focus.run.id if focus.run and (focus.run_is_chosen or focus.task_id) else None
        self._columns = {column.run.id: self._parts_of(column) for column in columns}
        self._found: dict[tuple[int, str], list[summaries.Cell]] = defaultdict(list)
        for cell in summaries.cells(view.visit.tx, self._columns.keys(), {line.name for line in lines if line.spec}):
            self._found[cell.run, cell.task_id].append(cell)
        self._stuck = summaries.stuck(view.visit.tx, [column.run.id for column in columns if not column.run.ended_at])
        self._plain = {state: _Look(f"s-{state}", str(escape(view.words.state(state)))) for state in STATES}

    def of(self, line: Line) -> Markup:
        looks = self._looks(line)
        changes = {"task": line.name} if line.spec else {"task": None, **self._folding.toggled(line.name)}
        address = selecting(self._view, run=None, **changes)
        address, name = str(escape(address + ("&" if "?" in address else "?"))), str(escape(line.name))
        stuck = {key for key, task_id in self._stuck if task_id == line.name or task_id in line.members}
        cells = []
        for key, (td, run_id, date) in self._columns.items():
            if not (look := looks.get(key)):
                cells.append(f"{td}</td>")
                continue
            styles = f"{look.styles} stuck" if key in stuck else look.styles
            more = f' title="{look.said}"' if look.is_counted else ""
            if key == self._selected and line.name == self._focus.task_id:
                more += ' aria-current="true"'
            cells.append(
                f'{td}<a class="mark {styles}" href="{address}run={run_id}" tabindex="-1" '
                f'aria-label="{name}, {date}, {look.said}"{more}>{look.content}</a></td>'
            )
        return Markup("".join(cells))

    def _parts_of(self, column: Column) -> tuple[str, str, str]:
        """What all its cells share: their opening tag, the run's id for an address, and its date."""
        run = column.run
        styles = " ".join(
            name for name, holds in (("chosen", run.id == self._selected), ("gap", column.follows_a_gap)) if holds
        )
        date = self._view.words.clock(run.logical_date or run.run_after, seconds=False)
        return f'<td class="{styles}">' if styles else "<td>", quote(run.run_id, safe=":"), date

    def _looks(self, line: Line) -> dict[int, _Look]:
        if line.spec:
            return {key: self._of_task(found) for key in self._columns if (found := self._found.get((key, line.name)))}
        if not line.folded:
            return {}
        tx, keys = self._view.visit.tx, self._columns.keys()
        retried = {task.run for task in summaries.retried(tx, keys, line.members)}
        counts = summaries.task_counts(tx, keys, line.members)
        return {key: self._of_many(of_run, retried=key in retried) for key, of_run in counts.items()}

    def _of_task(self, found: list[summaries.Cell]) -> _Look:
        if found[0].mapped or len(found) > 1:
            retried = any(cell.retried and cell.state is TaskState.SUCCESS for cell in found)
            return self._of_many(Counter({cell.state: cell.instances for cell in found}), retried=retried)
        if found[0].state is TaskState.SUCCESS and found[0].retried:
            return _Look(
                "s-success retried", str(self._view.words.html("success on try {number}", number=found[0].tries))
            )
        return self._plain[found[0].state]

    def _of_many(self, counts: Counts, *, retried: bool) -> _Look:
        worst, said = in_order(counts)[0][0], in_words(self._view.words, counts)
        styles = f"s-{worst}"
        if retried:
            styles += " retried"
            said = self._view.words.say("{counts}, some after a retry", counts=said)
        said, count = str(escape(said)), f"<b>{_short(counts[worst])}</b>"
        if len(counts) == 1:
            # What has not run may not have been expanded either, so its count would mislead.
            return _Look(f"alike {styles}", said, "" if worst in _NOT_RUN else count, is_counted=True)
        share = _FAILED_SHARE if worst is TaskState.FAILED else _WORST_SHARE
        return _Look(f"many {styles}", said, f"{stack(counts, worst_share=share)}{count}", is_counted=True)


def _short(count: int) -> str:
    return str(count) if count < 1000 else f"{count // 1000}k"
