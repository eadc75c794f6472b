"""Work that is written in a `with setup >> teardown:` block, and that Airflow's wiring leaves outside it."""

from collections.abc import Iterator

from windward.model.findings import Finding, Mistake
from windward.sdk.dag import DAG


def unwired_work(dag: DAG) -> Iterator[Finding]:
    """Yield a finding for each task that is not between the setups and the teardowns of its block."""
    reported = set()
    for scope in reversed(dag.scopes):
        work = [task for task in scope.tasks if task.get_dag() is dag and not task.is_setup and not task.is_teardown]
        for end in scope.ends:
            wired = end.get_flat_relative_ids(upstream=end.is_teardown)
            for task in work:
                if task.task_id in wired or task.task_id in reported:
                    continue
                reported.add(task.task_id)
                if end.is_teardown:
                    problem = f"teardown {end.task_id!r} does not wait for it"
                else:
                    problem = f"it does not wait for setup {end.task_id!r}"
                message = (
                    f"Task {task.task_id!r} is in the `with` block of line {scope.defined_at.line}, but {problem}, "
                    "as in Airflow. Put it between the block's setup and teardown with >>."
                )
                yield Finding(task.defined_at.path, task.defined_at.line, Mistake.OUTSIDE_SCOPE, message)
