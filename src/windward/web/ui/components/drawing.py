"""Where the boxes and lines of a drawing go. Graphviz is given only sizes, in a process of its own."""

import json
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from windward.model.errors import WindwardError
from windward.model.phrases import Phrase

PATIENCE_SECONDS = 20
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


class Tie(NamedTuple):
    source: int
    target: int
    label_width: int = 0


class Place(NamedTuple):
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
    boxes: list[Place]
    frames: list[Place]
    routes: list[Route]


def lay_out(boxes: Sequence[Shape], frames: Sequence[Shape], ties: Sequence[Tie]) -> Layout:
    """A frame comes after the one around it."""
    with _one_at_a_time:
        found = _laid_out(tuple(boxes), tuple(frames), tuple(ties))
    if not found:
        raise WindwardError(Phrase("The graph is too tangled to draw. Fold its groups, or use the tree."))
    return found


@lru_cache(maxsize=64)
def _laid_out(boxes: tuple[Shape, ...], frames: tuple[Shape, ...], ties: tuple[Tie, ...]) -> Layout | None:
    source = "\n".join(_source(boxes, frames, ties)).encode()
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _DOT],
            input=source,
            stdout=subprocess.PIPE,
            timeout=PATIENCE_SECONDS,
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

    def box(name: str, shape: Shape) -> Place:
        x, y = point(objects[name]["pos"])
        return Place(x - shape.width // 2, y - shape.height // 2, shape.width, shape.height)

    def frame(name: str) -> Place:
        left, bottom, right, top = _numbers(objects[name]["bb"])
        return Place(*point(f"{left},{top}"), round(right - left), round(top - bottom))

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


def _source(boxes: Sequence[Shape], frames: Sequence[Shape], ties: Sequence[Tie]) -> Iterator[str]:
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
