"""`dags simulate`."""

from __future__ import annotations

import os
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from windward import timetables
from windward.cli import home, options, output
from windward.model.errors import WindwardError
from windward.model.schedules import Timing
from windward.queries import formatting

if TYPE_CHECKING:
    from windward.testing.simulate.results import SimulatedRun

COLUMNS = ("at", "dag_id", "logical_date", "data_interval_start", "data_interval_end", "partition_key", "cause")
MAX_CAUSES_NAMED = 4


@click.command("simulate", cls=options.Command)
@click.argument("dag_ids", metavar="[DAG]...", nargs=-1)
@click.option("--from", "start", type=options.DATE, required=True, help="The first moment of the period.")
@click.option("--to", "end", type=options.DATE, required=True, help="Its last moment. A date alone is its midnight.")
@options.subdir
@options.form
def simulate(dag_ids: tuple[str, ...], start: datetime, end: datetime, subdir: Path | None, form: str) -> None:
    """Show every run of a period, and what starts it. No task runs, and nothing is stored.

    With DAGs named, it shows their runs and the runs that those start.
    """
    if end < start:
        raise WindwardError(f"--to is {end.isoformat()}, which is before --from. Swap them.")
    folder, only = home.place_to_read(subdir)
    os.environ["WINDWARD__CORE__DAGS_FOLDER"] = str(folder)

    from windward.testing.simulate import command  # It brings in the SDK.

    with output.aside():
        found = command.simulate(only, dag_ids, start, end)
    rows = [_row(each, found.timings[each.run.dag_id]) for each in found.runs]
    if rows or form in ("json", "yaml"):
        output.show(rows, form, COLUMNS, spare=("logical_date", "data_interval_end"))
    count = formatting.pluralize(len(rows), "run")
    if rows:
        count += f" of {formatting.pluralize(len({row['dag_id'] for row in rows}), 'DAG')}"
    output.note(f"{count} from {start.isoformat()} to {end.isoformat()}.")
    if not found.timings:
        output.note(f"There are no DAGs in {only}.")
    for note in found.notes:
        output.note(str(note))


def _row(simulated: SimulatedRun, timing: Timing) -> output.Row:
    run = simulated.run
    return {
        "at": simulated.at,
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "run_type": run.run_type,
        "dialect": run.dialect,
        "logical_date": run.logical_date,
        "data_interval_start": run.interval_start,
        "data_interval_end": run.interval_end,
        "partition_key": run.partition_key,
        "cause": _cause(simulated, timing),
        "caused_by": [
            {"dag_id": by.run.dag_id, "run_id": by.run.run_id, "task_id": task_id, "dataset": uri}
            for by, task_id, uri in simulated.causes
        ],
    }


def _cause(simulated: SimulatedRun, timing: Timing) -> str:
    if not simulated.causes:
        return f"schedule {timetables.summary(timing.schedule)}"
    counts = Counter((f"{by.run.dag_id}.{task_id}", uri) for by, task_id, uri in simulated.causes)
    parts = [
        f"{task} updated {uri}" + f" {count} times" * (count > 1)
        if uri
        else f"{task} {'cleared' if simulated.again else 'triggered'} it"
        for (task, uri), count in counts.most_common(MAX_CAUSES_NAMED)
    ]
    return "; ".join(parts) + f"; and {len(counts) - len(parts)} more" * (len(counts) > len(parts))
