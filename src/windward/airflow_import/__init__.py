"""`windward import-airflow`: import an Airflow home and its database, without writing to either.

An import can be repeated while Airflow keeps running. The last one, the cut-over, hands the DAGs to Windward.
Throughout this package, `theirs` is Airflow's side and `ours` is Windward's.
"""
