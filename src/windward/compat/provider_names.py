"""Where Airflow's providers keep the names that we have built in. The rows read as those of `names` do."""

ROWS: list[tuple[str, str, str]] = []
