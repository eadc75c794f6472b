"""`dags simulate`: the runs of a period, worked out with the scheduler's own rules and without running a task."""
