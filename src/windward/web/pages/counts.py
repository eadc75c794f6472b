"""Tasks counted by state: as a list, in words and as a bar."""

from markupsafe import Markup

from windward.model.states import TaskState
from windward.store.summaries import Counts
from windward.web.pages.words import Words

#: The order of a stacked bar, and of a row of counts.
WORST_FIRST = [
    *(TaskState.FAILED, TaskState.UPSTREAM_FAILED, TaskState.UP_FOR_RETRY, TaskState.AWAITING_INPUT),
    *(TaskState.RESTARTING, TaskState.RUNNING, TaskState.DEFERRED, TaskState.UP_FOR_RESCHEDULE, TaskState.QUEUED),
    *(TaskState.SCHEDULED, TaskState.NONE, TaskState.SUCCESS, TaskState.SKIPPED, TaskState.REMOVED),
]


def in_order(counts: Counts) -> list[tuple[TaskState, int]]:
    return [(state, counts[state]) for state in WORST_FIRST if counts[state]]


def in_words(words: Words, counts: Counts) -> str:
    return ", ".join(f"{words.state(state)} {count:,}" for state, count in in_order(counts))


def stack(counts: Counts, worst_share: float = 0) -> Markup:
    """Return a bar in which even one instance in a thousand shows. The worst state fills at least `worst_share`."""
    widths = {state: max(count, counts.total() / 8) for state, count in in_order(counts)}
    if worst_share:
        worst, *others = widths
        widths[worst] = max(widths[worst], sum(widths[state] for state in others) * worst_share / (1 - worst_share))
    parts, x = [], 0.0
    for state, width in widths.items():
        parts.append(f'<rect class="s-{state}" x="{x:g}" width="{width:g}" height="1"/>')
        x += width
    return Markup(f'<svg class="stack" viewBox="0 0 {x:g} 1" preserveAspectRatio="none">{"".join(parts)}</svg>')
