"""Time along the Gantt chart, with long stretches in which nothing ran folded short."""

from bisect import bisect_right
from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import pairwise

#: A pause is folded if it is this many times as long as all the work, and long in itself.
_TIMES_THE_WORK, _LEAST_PAUSE = 0.5, timedelta(seconds=10)
_FOLDED_SHARE = 0.06
#: Seconds between two ticks.
_STEPS = [
    *(0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5),
    *(1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(3600 * hours for hours in (1, 2, 6, 24)),
]


class Timescale:
    def __init__(self, start: datetime, end: datetime, busy: Iterable[tuple[datetime, datetime]]) -> None:
        self.start, end = start, max(end, start + timedelta(milliseconds=1))
        pauses, reached = [], start
        for begin, finish in (*sorted(busy), (end, end)):
            pauses += [(reached, begin)] * (begin > reached)
            reached = max(reached, finish)
        work = end - start - sum((finish - begin for begin, finish in pauses), timedelta())
        self.folds = [each for each in pauses if work and each[1] - each[0] > max(work * _TIMES_THE_WORK, _LEAST_PAUSE)]
        self._moments = [start, *(moment for fold in self.folds for moment in fold), end]
        self._shown = (end - start - sum((finish - begin for begin, finish in self.folds), timedelta())).total_seconds()
        fold_length = self._shown * min(_FOLDED_SHARE, 0.4 / max(len(self.folds), 1))
        self._places = [0.0]
        for at, (begin, finish) in enumerate(pairwise(self._moments)):
            self._places.append(self._places[-1] + (fold_length if at % 2 else (finish - begin).total_seconds()))

    def x(self, moment: datetime) -> float:
        """In percent."""
        at = min(max(bisect_right(self._moments, moment) - 1, 0), len(self._moments) - 2)
        begin, finish = self._moments[at : at + 2]
        share = min(max((moment - begin) / (finish - begin), 0), 1) if finish > begin else 0
        return round(100 * (self._places[at] + share * (self._places[at + 1] - self._places[at])) / self._places[-1], 2)

    def ticks(self) -> list[tuple[float, timedelta]]:
        """Round times since the start, outside the folds."""
        step = timedelta(seconds=next((each for each in _STEPS if each >= self._shown / 8), self._shown / 8))
        found: list[tuple[float, timedelta]] = []
        for begin, finish in zip(self._moments[::2], self._moments[1::2], strict=True):
            for count in range(-((self.start - begin) // step), (finish - self.start) // step + 1):
                if (x := self.x(self.start + count * step)) < 95 and (not found or x - found[-1][0] > 7):
                    found.append((x, count * step))
        return found
