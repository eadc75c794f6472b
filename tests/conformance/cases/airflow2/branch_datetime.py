"""Date and weekday branches on a logical date of Monday midnight: on a bound, past one, and with times of day."""

from datetime import datetime, time

from airflow import DAG
from airflow.operators.datetime import BranchDateTimeOperator
from airflow.operators.empty import EmptyOperator
from airflow.operators.weekday import BranchDayOfWeekOperator
from airflow.utils.weekday import WeekDay


def fork(kind, name, **kwargs):
    branch = kind(
        task_id=name,
        follow_task_ids_if_true=f"{name}_yes",
        follow_task_ids_if_false=[f"{name}_no"],
        use_task_logical_date=True,
        **kwargs,
    )
    branch >> [EmptyOperator(task_id=f"{name}_{side}") for side in ("yes", "no")]


with DAG("a2_branch_datetime", start_date=datetime(2024, 1, 1), schedule="@once"):
    fork(BranchDateTimeOperator, "on_bound", target_lower=datetime(2024, 1, 1), target_upper=None)
    fork(BranchDateTimeOperator, "too_late", target_lower=None, target_upper=datetime(2023, 12, 31))
    fork(BranchDateTimeOperator, "morning", target_lower=time(6), target_upper=time(12))
    fork(BranchDateTimeOperator, "over_midnight", target_lower=time(22), target_upper=time(2))
    fork(BranchDayOfWeekOperator, "monday", week_day="monday")
    fork(BranchDayOfWeekOperator, "weekend", week_day=[WeekDay.SATURDAY, WeekDay.SUNDAY])
