"""Runs DAGs without a server: `dags test`, `tasks test` and `dag.test()`."""
