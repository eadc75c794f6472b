"""The result of one DAG: the run's state and, for each task instance, its state followed by its attempts."""

import json


def result_of(run_state, rows, tries):
    """Build a result. `rows` are (task id, map index, state), and `tries` is the file of the tasks' attempts."""
    result = {task_id + (f"[{index}]" if index >= 0 else ""): [str(state)] for task_id, index, state in sorted(rows)}
    for name, *seen in map(json.loads, tries.read_text("utf-8").splitlines() if tries.exists() else []):
        while seen[-1] is None:
            seen.pop()
        result.setdefault(name, ["gone"]).append(seen)
    return {"run": [str(run_state)], **result}


def instances_of(task, result):
    """Return a task's part of a result by map index, which is -1 if the task is not mapped."""
    parts = ((name.partition("["), seen) for name, seen in result.items())
    return {int(index[:-1] or -1): seen for (task_id, _, index), seen in parts if task_id == task.id}
