"""`dags simulate`: lists the runs of a period, using the engine's rules and without running a task."""
