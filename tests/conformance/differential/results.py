"""What became of one DAG. For the run, its state. For each instance, its state, and then each try of its code."""

import json


def result_of(run_state, rows, tries):
    """`rows` are (task id, map index, state). `tries` is the file in which the tasks noted their number and input."""
    result = {task_id + (f"[{index}]" if index >= 0 else ""): [str(state)] for task_id, index, state in sorted(rows)}
    for name, *seen in map(json.loads, tries.read_text("utf-8").splitlines() if tries.exists() else []):
        while seen[-1] is None:
            seen.pop()
        result.setdefault(name, ["gone"]).append(seen)
    return {"run": [str(run_state)], **result}


def instances_of(task, result):
    """By map index, which is -1 if there is none."""
    parts = ((name.partition("["), seen) for name, seen in result.items())
    return {int(index[:-1] or -1): seen for (task_id, _, index), seen in parts if task_id == task.id}
