"""Graphs of boxes, frames and arrows, laid out by Graphviz for rendering as SVG."""

import json
import subprocess
import sys
import threading
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from markupsafe import Markup

from windward.model.errors import WindwardError
from windward.model.i18n import Phrase

LAYOUT_TIMEOUT_SECONDS = 20
MARGIN = 24
#: Graphviz holds the GIL while it works, which would stop the scheduler, so it runs in its own process.
_GRAPHVIZ_SCRIPT = (
    "import os, sys; os.nice(10); import pygraphviz; "
    "sys.stdout.buffer.write(pygraphviz.AGraph(string=sys.stdin.read()).draw(format='json0', prog='dot'))"
)
_layout_lock = threading.Lock()
MAX_BOXES, MAX_ARROWS = 300, 1500
#: The width of an average character, in pixels.
_TITLE_CHAR_WIDTH, _DETAIL_CHAR_WIDTH = 7.4, 6.2
_MAX_TEXT_WIDTH = 36


class Shape(NamedTuple):
    """The size of a box, or of a frame's heading, as given to Graphviz."""

    width: int
    height: int
    #: The index of the enclosing frame.
    frame: int | None = None


class Edge(NamedTuple):
    """An arrow between the boxes at two indexes, as given to Graphviz."""

    source: int
    target: int
    label_width: int = 0


class Rectangle(NamedTuple):
    """The position and size of a box or a frame, in pixels."""

    x: int
    y: int
    width: int
    height: int


class Route(NamedTuple):
    """The SVG path of an arrow, and the position of its label."""

    path: str
    label_at: tuple[int, int] | None


class Layout(NamedTuple):
    """The geometry of a drawing. Its lists are in the order of the drawing's boxes, frames and arrows."""

    width: int
    height: int
    boxes: list[Rectangle]
    frames: list[Rectangle]
    routes: list[Route]


@dataclass
class Box:
    """A task, a collapsed group, an asset or a DAG in a drawing."""

    name: str
    title: str
    #: CSS classes: `task`, `group`, `asset` or `dag`, and any modifiers.
    styles: list[str]
    link: str
    detail: str = ""
    state: str | None = None
    #: A duration or count beside the detail. It does not affect the width, so the layout is the same for every run.
    remark: str = ""
    #: A label above the box, such as a trigger rule.
    tag: str = ""
    frame: str | None = None
    state_bar: Markup | None = None


@dataclass
class Frame:
    """The outline of an expanded task group, which may be inside another frame."""

    title: str
    link: str
    frame: str | None


@dataclass
class Arrow:
    """The label and CSS classes of an arrow."""

    label: str = ""
    styles: list[str] = field(default_factory=list)


@dataclass
class Drawing:
    """A graph to draw. Boxes and frames have string keys, and an arrow's key is the pair of its boxes' keys."""

    boxes: dict[str, Box] = field(default_factory=dict)
    frames: dict[str, Frame] = field(default_factory=dict)
    arrows: dict[tuple[str, str], Arrow] = field(default_factory=dict)
    #: How many boxes `trim` removed.
    omitted: int = 0
    layout: Layout | None = None

    def connect(self, source: str, target: str, label: str = "") -> Arrow:
        """Return the arrow between two boxes, adding it if there is none."""
        return self.arrows.setdefault((source, target), Arrow(shorten(label)))

    def trim(self, centre: str | None) -> None:
        """If the drawing is too large, keep only the boxes that are nearest to `centre`."""
        if len(self.boxes) <= MAX_BOXES and len(self.arrows) <= MAX_ARROWS:
            return
        neighbours: dict[str, list[str]] = defaultdict(list)
        for source, target in self.arrows:
            neighbours[source].append(target)
            neighbours[target].append(source)
        kept: set[str] = set()
        queue = deque([centre] if centre in self.boxes else [])
        arrow_count, others = 0, iter(self.boxes)
        while len(kept) < MAX_BOXES:
            key = queue.popleft() if queue else next(others, None)
            if key is None:
                break
            if key not in kept:
                arrow_count += len(kept.intersection(neighbours[key]))
                if arrow_count > MAX_ARROWS:
                    break
                kept.add(key)
                queue += neighbours[key][:MAX_BOXES]
        self.omitted = len(self.boxes) - len(kept)
        self.boxes = {key: box for key, box in self.boxes.items() if key in kept}
        self.arrows = {ends: arrow for ends, arrow in self.arrows.items() if kept.issuperset(ends)}

    def lay_out(self) -> None:
        """Drop empty frames, shorten long titles and set `layout`. Raise if Graphviz cannot lay the graph out."""
        if not self.boxes:
            return
        used = {box.frame for box in self.boxes.values()}
        for key in reversed(self.frames):
            if key in used:
                used.add(self.frames[key].frame)
        self.frames = {key: frame for key, frame in self.frames.items() if key in used}
        frame_index: dict[str | None, int] = {key: index for index, key in enumerate(self.frames)}
        box_index = {key: index for index, key in enumerate(self.boxes)}
        boxes, frames, edges = [], [], []
        for box in self.boxes.values():
            box.title = shorten(box.title)
            boxes.append(Shape(_box_width(box), 46, frame_index.get(box.frame)))
        for frame in self.frames.values():
            frame.title = shorten(frame.title)
            width = round(_text_width(frame.title) * _TITLE_CHAR_WIDTH) + 28
            frames.append(Shape(width, 20, frame_index.get(frame.frame)))
        for (source, target), arrow in self.arrows.items():
            width = round(_text_width(arrow.label) * _DETAIL_CHAR_WIDTH)
            edges.append(Edge(box_index[source], box_index[target], width))
        with _layout_lock:
            self.layout = _run_graphviz(tuple(boxes), tuple(frames), tuple(edges))
        if not self.layout:
            raise WindwardError(Phrase("The graph is too complex to draw. Collapse its groups, or use the Tree tab."))


def shorten(text: str) -> str:
    """Shorten a text to fit a box. The middle is dropped, since long ids tend to differ at their ends."""
    if _text_width(text) <= _MAX_TEXT_WIDTH:
        return text
    half = int(min(len(text), _MAX_TEXT_WIDTH * len(text) / _text_width(text)) / 2) - 1
    return f"{text[:half]}…{text[-half:]}"


@lru_cache(maxsize=64)
def _run_graphviz(boxes: tuple[Shape, ...], frames: tuple[Shape, ...], edges: tuple[Edge, ...]) -> Layout | None:
    """Return the layout, or None if Graphviz fails or times out. A frame must come after its enclosing frame."""
    source = "\n".join(_dot_source(boxes, frames, edges)).encode()
    command = [sys.executable, "-P", "-c", _GRAPHVIZ_SCRIPT]
    try:
        done = subprocess.run(command, input=source, stdout=subprocess.PIPE, timeout=LAYOUT_TIMEOUT_SECONDS, check=True)
    except subprocess.SubprocessError:
        return None
    drawn = json.loads(done.stdout)
    width, height = _numbers(drawn["bb"])[2:]
    objects = {item["name"]: item for item in drawn.get("objects", ())}
    routes = {item["id"]: item for item in drawn.get("edges", ())}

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
        first, *rest = ("{},{}".format(*point(text)) for text in edge["pos"].split())
        return Route(f"M{first}C{' '.join(rest)}", point(edge["lp"]) if "lp" in edge else None)

    return Layout(
        round(width) + 2 * MARGIN,
        round(height) + 2 * MARGIN,
        [box(f"n{index}", shape) for index, shape in enumerate(boxes)],
        [frame(f"cluster{index}") for index in range(len(frames))],
        [route(routes[f"e{index}"]) for index in range(len(edges))],
    )


def _dot_source(boxes: Sequence[Shape], frames: Sequence[Shape], edges: Sequence[Edge]) -> Iterator[str]:
    inside: dict[int | None, list[str]] = defaultdict(list)
    for index, box in enumerate(boxes):
        inside[box.frame].append(f"n{index} [width={box.width / 72}, height={box.height / 72}]")
    for index, frame in reversed(list(enumerate(frames))):
        heading = f"label={_blank_label(frame.width, frame.height)}; labeljust=l; margin=12"
        inside[frame.frame].append(f"subgraph cluster{index} {{ {heading}; {'; '.join(inside[index])} }}")
    yield "digraph { rankdir=LR; nodesep=0.22; ranksep=0.55; nslimit=5; newrank=true"
    yield 'node [shape=box, fixedsize=true, label=""]; edge [dir=none, tailport=e, headport=w]'
    yield from inside[None]
    for index, edge in enumerate(edges):
        label = f", label={_blank_label(edge.label_width, 16)}" if edge.label_width else ""
        yield f"n{edge.source} -> n{edge.target} [id=e{index}{label}]"
    yield "}"


def _blank_label(width: int, height: int) -> str:
    """Return an empty label of a fixed size. Graphviz would need fonts to measure real text."""
    return f'<<table fixedsize="true" width="{width}" height="{height}"><tr><td></td></tr></table>>'


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def _text_width(text: str) -> float:
    """Estimate the width of a text, in average characters."""
    return sum(map(_char_width, text))


def _char_width(char: str) -> float:
    if unicodedata.east_asian_width(char) in "WF":
        return 1.8
    return 1.25 if char.isupper() or char in "mw" else 1


def _box_width(box: Box) -> int:
    room_for_remark = 52 if "task" in box.styles else 0
    widths = (
        _text_width(box.title) * _TITLE_CHAR_WIDTH,
        _text_width(box.detail) * _DETAIL_CHAR_WIDTH + room_for_remark,
        _text_width(box.tag) * _DETAIL_CHAR_WIDTH - 24,
    )
    return round(max(widths)) + 46
