"""Boxes, frames and arrows with their words, ready for SVG: a graph of tasks, or one of datasets."""

import unicodedata
from dataclasses import dataclass, field

from markupsafe import Markup

from windward.web.pages import layout
from windward.web.pages.layout import Layout, Shape, Tie

MOST_BOXES, MOST_ARROWS = 300, 1500
_TITLE_LETTER, _DETAIL_LETTER = 7.4, 6.2
_MOST_LETTERS = 36


@dataclass
class Box:
    name: str
    title: str
    #: `task`, `group`, `dataset` or `dag`, and whatever else its style goes by.
    styles: list[str]
    link: str
    detail: str = ""
    state: str | None = None
    #: Beside its detail. The box is as wide whatever this says, so that it keeps its place from run to run.
    remark: str = ""
    #: Above it.
    tag: str = ""
    frame: str | None = None
    stack: Markup | None = None


@dataclass
class Frame:
    title: str
    link: str
    frame: str | None


@dataclass
class Arrow:
    label: str = ""
    styles: list[str] = field(default_factory=list)


@dataclass
class Drawing:
    boxes: dict[str, Box] = field(default_factory=dict)
    frames: dict[str, Frame] = field(default_factory=dict)
    arrows: dict[tuple[str, str], Arrow] = field(default_factory=dict)
    #: How many boxes there was no room for.
    left_out: int = 0

    def tie(self, source: str, target: str, label: str = "") -> Arrow:
        return self.arrows.setdefault((source, target), Arrow(clipped(label)))

    def trim(self, centre: str | None) -> None:
        """Keep what is nearest to one box, if the whole is too much to draw."""
        if len(self.boxes) <= MOST_BOXES and len(self.arrows) <= MOST_ARROWS:
            return
        beside: dict[str, list[str]] = {key: [] for key in self.boxes}
        for source, target in self.arrows:
            beside[source].append(target)
            beside[target].append(source)
        kept: set[str] = set()
        arrows, others, line = 0, iter(self.boxes), [centre] if centre in self.boxes else []
        while len(kept) < MOST_BOXES and (key := line.pop(0) if line else next(others, None)):
            if key not in kept:
                if (arrows := arrows + len(kept.intersection(beside[key]))) > MOST_ARROWS:
                    break
                kept.add(key)
                line += beside[key][:MOST_BOXES]
        self.left_out = len(self.boxes) - len(kept)
        self.boxes = {key: box for key, box in self.boxes.items() if key in kept}
        self.arrows = {ends: arrow for ends, arrow in self.arrows.items() if kept.issuperset(ends)}

    def lay_out(self) -> Layout:
        used = {box.frame for box in self.boxes.values()}
        for key in reversed(self.frames):
            used |= {self.frames[key].frame} if key in used else set()
        self.frames = {key: frame for key, frame in self.frames.items() if key in used}
        frames: dict[str | None, int] = {key: at for at, key in enumerate(self.frames)}
        boxes = {key: at for at, key in enumerate(self.boxes)}
        titled: list[Box | Frame] = [*self.boxes.values(), *self.frames.values()]
        for each in titled:
            each.title = clipped(each.title)
        return layout.lay_out(
            [Shape(_width(box), 46, frames.get(box.frame)) for box in self.boxes.values()],
            [
                Shape(round(letters(each.title) * _TITLE_LETTER) + 28, 20, frames.get(each.frame))
                for each in self.frames.values()
            ],
            [
                Tie(boxes[source], boxes[target], round(letters(each.label) * _DETAIL_LETTER))
                for (source, target), each in self.arrows.items()
            ],
        )


def letters(text: str) -> float:
    """Its width, in average letters."""
    return sum(
        1.8 if unicodedata.east_asian_width(each) in "WF" else 1.25 if each.isupper() or each in "mw" else 1
        for each in text
    )


def clipped(text: str) -> str:
    """Long ids tend to differ at their ends, so the middle goes."""
    if letters(text) <= _MOST_LETTERS:
        return text
    half = int(min(len(text), _MOST_LETTERS * len(text) / letters(text)) / 2) - 1
    return f"{text[:half]}…{text[-half:]}"


def _width(box: Box) -> int:
    room_for_remark = 52 * ("task" in box.styles)
    widths = (
        letters(box.title) * _TITLE_LETTER,
        letters(box.detail) * _DETAIL_LETTER + room_for_remark,
        letters(box.tag) * _DETAIL_LETTER - 24,
    )
    return round(max(widths)) + 46
