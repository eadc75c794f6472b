"""Where the boxes and lines of a drawing go. Graphviz is given only sizes, in a process of its own."""

import json
import subprocess
import sys
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from markupsafe import Markup

from windward.model.errors import WindwardError
from windward.model.i18n import Phrase

LAYOUT_TIMEOUT_SECONDS = 20
MARGIN = 24
#: Graphviz holds the interpreter's lock while it works, which would stop the scheduler.
_DOT = (
    "import os, sys; os.nice(10); import pygraphviz; "
    "sys.stdout.buffer.write(pygraphviz.AGraph(string=sys.stdin.read()).draw(format='json0', prog='dot'))"
)
_one_at_a_time = threading.Lock()


class Shape(NamedTuple):
    """A box, or a frame with a heading of this size."""

    width: int
    height: int
    #: The position of the frame around it.
    frame: int | None = None


class Edge(NamedTuple):
    source: int
    target: int
    label_width: int = 0


class Rectangle(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Route(NamedTuple):
    path: str
    label_at: tuple[int, int] | None


class Layout(NamedTuple):
    width: int
    height: int
    boxes: list[Rectangle]
    frames: list[Rectangle]
    routes: list[Route]


def compute_layout(boxes: Sequence[Shape], frames: Sequence[Shape], ties: Sequence[Edge]) -> Layout:
    """A frame comes after the one around it."""
    with _one_at_a_time:
        found = _laid_out(tuple(boxes), tuple(frames), tuple(ties))
    if not found:
        raise WindwardError(Phrase("The graph is too tangled to draw. Fold its groups, or use the tree."))
    return found


@lru_cache(maxsize=64)
def _laid_out(boxes: tuple[Shape, ...], frames: tuple[Shape, ...], ties: tuple[Edge, ...]) -> Layout | None:
    source = "\n".join(_source(boxes, frames, ties)).encode()
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _DOT],
            input=source,
            stdout=subprocess.PIPE,
            timeout=LAYOUT_TIMEOUT_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError:
        return None
    drawn = json.loads(done.stdout)
    width, height = _numbers(drawn["bb"])[2:]
    objects = {each["name"]: each for each in drawn.get("objects", ())}
    edges = {each["id"]: each for each in drawn.get("edges", ())}

    def point(text: str) -> tuple[int, int]:
        x, y = _numbers(text)[:2]
        return round(x) + MARGIN, round(height - y) + MARGIN

    def box(name: str, shape: Shape) -> Rectangle:
        x, y = point(objects[name]["pos"])
        return Rectangle(x - shape.width // 2, y - shape.height // 2, shape.width, shape.height)

    def frame(name: str) -> Rectangle:
        left, bottom, right, top = _numbers(objects[name]["bb"])
        return Rectangle(*point(f"{left},{top}"), round(right - left), round(top - bottom))

    def route(edge: dict[str, Any]) -> Route:
        first, *rest = ("{},{}".format(*point(each)) for each in edge["pos"].split())
        return Route(f"M{first}C{' '.join(rest)}", point(edge["lp"]) if "lp" in edge else None)

    return Layout(
        round(width) + 2 * MARGIN,
        round(height) + 2 * MARGIN,
        [box(f"n{at}", shape) for at, shape in enumerate(boxes)],
        [frame(f"cluster{at}") for at in range(len(frames))],
        [route(edges[f"e{at}"]) for at in range(len(ties))],
    )


def _source(boxes: Sequence[Shape], frames: Sequence[Shape], ties: Sequence[Edge]) -> Iterator[str]:
    inside: dict[int | None, list[str]] = defaultdict(list)
    for at, box in enumerate(boxes):
        inside[box.frame].append(f"n{at} [width={box.width / 72}, height={box.height / 72}]")
    for at, frame in reversed(list(enumerate(frames))):
        heading = f"label={_blank(frame.width, frame.height)}; labeljust=l; margin=12"
        inside[frame.frame].append(f"subgraph cluster{at} {{ {heading}; {'; '.join(inside[at])} }}")
    yield "digraph { rankdir=LR; nodesep=0.22; ranksep=0.55; nslimit=5; newrank=true"
    yield 'node [shape=box, fixedsize=true, label=""]; edge [dir=none, tailport=e, headport=w]'
    yield from inside[None]
    for at, tie in enumerate(ties):
        label = f", label={_blank(tie.label_width, 16)}" if tie.label_width else ""
        yield f"n{tie.source} -> n{tie.target} [id=e{at}{label}]"
    yield "}"


def _blank(width: int, height: int) -> str:
    """Room for text, without any: Graphviz would need fonts to measure it."""
    return f'<<table fixedsize="true" width="{width}" height="{height}"><tr><td></td></tr></table>>'


def _numbers(text: str) -> list[float]:
    return [float(each) for each in text.split(",")]


MAX_BOXES, MAX_ARROWS = 300, 1500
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
        return self.arrows.setdefault((source, target), Arrow(shorten(label)))

    def trim(self, centre: str | None) -> None:
        """Keep what is nearest to one box, if the whole is too much to draw."""
        if len(self.boxes) <= MAX_BOXES and len(self.arrows) <= MAX_ARROWS:
            return
        beside: dict[str, list[str]] = {key: [] for key in self.boxes}
        for source, target in self.arrows:
            beside[source].append(target)
            beside[target].append(source)
        kept: set[str] = set()
        arrows, others, line = 0, iter(self.boxes), [centre] if centre in self.boxes else []
        while len(kept) < MAX_BOXES and (key := line.pop(0) if line else next(others, None)):
            if key not in kept:
                if (arrows := arrows + len(kept.intersection(beside[key]))) > MAX_ARROWS:
                    break
                kept.add(key)
                line += beside[key][:MAX_BOXES]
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
            each.title = shorten(each.title)
        return compute_layout(
            [Shape(_width(box), 46, frames.get(box.frame)) for box in self.boxes.values()],
            [
                Shape(round(_text_width(each.title) * _TITLE_LETTER) + 28, 20, frames.get(each.frame))
                for each in self.frames.values()
            ],
            [
                Edge(boxes[source], boxes[target], round(_text_width(each.label) * _DETAIL_LETTER))
                for (source, target), each in self.arrows.items()
            ],
        )


def _text_width(text: str) -> float:
    """Its width, in average letters."""
    return sum(
        1.8 if unicodedata.east_asian_width(each) in "WF" else 1.25 if each.isupper() or each in "mw" else 1
        for each in text
    )


def shorten(text: str) -> str:
    """Long ids tend to differ at their ends, so the middle goes."""
    if _text_width(text) <= _MOST_LETTERS:
        return text
    half = int(min(len(text), _MOST_LETTERS * len(text) / _text_width(text)) / 2) - 1
    return f"{text[:half]}…{text[-half:]}"


def _width(box: Box) -> int:
    room_for_remark = 52 * ("task" in box.styles)
    widths = (
        _text_width(box.title) * _TITLE_LETTER,
        _text_width(box.detail) * _DETAIL_LETTER + room_for_remark,
        _text_width(box.tag) * _DETAIL_LETTER - 24,
    )
    return round(max(widths)) + 46
