"""Read a JSON list of DAG sources from standard input, and print the edges of each on one line.

Airflow's own Python runs this as a script, so it imports nothing from the tests.
"""

import graphlib
import json
import os
import signal
import sys

#: Starts each line of results, since Airflow logs to the same output.
PREFIX = "edges: "
#: Airflow loops forever on some graphs.
TIMEOUT_SECONDS = 3


def edges_of(source):
    """Return the edges of the file's `dag` as text, such as `a>b b>c`. Raises if they form a cycle."""
    names = {"__name__": "nesting"}
    exec(source, names)
    children = {task.task_id: task.downstream_task_ids for task in names["dag"].tasks}
    graphlib.TopologicalSorter(children).prepare()
    pairs = ((parent, child) for parent in children for child in children[parent])
    return " ".join(sorted(">".join(task_id.rpartition(".")[2] for task_id in pair) for pair in pairs))


def edges_in_child(source):
    """Return the edges, or None if the file is rejected. It forks, since a failed file corrupts Airflow's state."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(TIMEOUT_SECONDS)
            os.write(writer, json.dumps(edges_of(source)).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return json.loads(answer or "null")


def main():
    sources = json.load(sys.stdin)
    # Import Airflow once, before the forks.
    exec(sources[0].partition("\nwith DAG")[0] + "\nwith DAG('warm', schedule=None): decorated('warm')", {})
    for source in sources:
        print(PREFIX + json.dumps(edges_in_child(source)), flush=True)


if __name__ == "__main__":
    main()
