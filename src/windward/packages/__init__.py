"""Install the packages that DAGs need beside Windward, without Airflow.

`windward install` must run in an environment that it is to repair, so these modules import no library but `packaging`.
"""
