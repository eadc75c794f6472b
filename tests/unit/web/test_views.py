"""What the views work out, apart from any page."""

from datetime import UTC, datetime, timedelta

from starlette.datastructures import ImmutableMultiDict

from windward.engine.graph import Graph
from windward.model.records import DeliveryStatus
from windward.model.spec import GraphSpec, GroupSpec, TaskSpec
from windward.queries.assets import STATUS_TEXT
from windward.web.ui.components.drawing import MAX_BOXES, Box, Drawing, Frame
from windward.web.ui.components.forms import Form
from windward.web.ui.dags.gantt import Timescale
from windward.web.ui.dags.grid import rows_by_dependency
from windward.web.ui.dags.page import CollapsedGroups

START = datetime(2024, 1, 1, tzinfo=UTC)
DIAMOND = Graph(
    GraphSpec(
        tasks=(
            TaskSpec(task_id="a"),
            TaskSpec(task_id="g.b", group="g", upstream=("a",)),
            TaskSpec(task_id="c", upstream=("a",)),
            TaskSpec(task_id="g.d", group="g", upstream=("g.b", "c")),
        ),
        groups=(GroupSpec(group_id="g", label="g"),),
    )
)


def form(**given):
    return Form(ImmutableMultiDict(given), UTC, posted=False)


def sketch(lines):
    return [
        " " * line.depth + line.title + ("" if line.first_index is None else f" ^{line.first_index}") for line in lines
    ]


def test_a_tree_branches_once_and_either_way():
    assert sketch(rows_by_dependency(DIAMOND, upwards=False)) == ["a", " g.b", "  g.d", " c", "  g.d ^2"]
    assert sketch(rows_by_dependency(DIAMOND, upwards=True)) == ["g.d", " g.b", "  a", " c", "  a ^2"]


def test_a_folded_group_opens_for_the_selected_task():
    assert sketch(CollapsedGroups(DIAMOND, form(flip="g"), None).rows()) == ["a", "g", "c"]
    assert sketch(CollapsedGroups(DIAMOND, form(flip="g"), "g.d").rows()) == [
        "a",
        "g",
        " b",
        " d",
        "c",
    ]


def test_a_long_pause_is_folded():
    def at(seconds):
        return START + timedelta(seconds=seconds)

    scale = Timescale(START, at(3620), [(at(0), at(10)), (at(3610), at(3620))])

    assert scale.folds == [(at(10), at(3610))]
    assert [round(scale.x(at(seconds))) for seconds in (0, 10, 3610, 3620)] == [0, 47, 53, 100]


def test_a_drawing_that_is_too_large_keeps_what_is_near_the_selection_and_is_laid_out_left_to_right():
    drawing = Drawing(
        {str(n): Box(str(n), '"; <b>', ["task"], "", frame="f" if n == 2500 else None) for n in range(5000)}
    )
    drawing.frames = {"f": Frame("f", "", None), "unused": Frame("", "", None)}
    for n in range(4999):
        drawing.connect(str(n), str(n + 1))

    drawing.trim("2500")
    drawing.lay_out()
    placed = drawing.layout

    assert (len(placed.boxes), len(placed.frames), drawing.omitted) == (MAX_BOXES, 1, 5000 - MAX_BOXES)
    assert {"2400", "2600"} <= drawing.boxes.keys()
    assert [box.x for box in placed.boxes] == sorted({box.x for box in placed.boxes})


def test_every_delivery_status_has_a_label():
    assert STATUS_TEXT.keys() == set(DeliveryStatus)


def test_an_end_date_includes_its_whole_day():
    assert form(to="2024-01-01").date_range() == (None, START + timedelta(days=1, microseconds=-1))
    assert form(to="2024-01-01T00:00:00").date_range() == (None, START)
