"""BashSensor with and without retry_exit_code, DayOfWeekSensor on the logical date, and a mapped sensor."""

from datetime import datetime

import probe
from airflow import DAG
from airflow.sensors.bash import BashSensor
from airflow.sensors.python import PythonSensor
from airflow.sensors.weekday import DayOfWeekSensor
from airflow.utils.weekday import WeekDay


def second_time(name, first_code):
    return f"test -e {probe.path(name)} || {{ touch {probe.path(name)}; exit {first_code}; }}"


with DAG(
    "a2_sensor_bash_weekday",
    start_date=datetime(2024, 1, 1),
    schedule="@once",
    default_args={"poke_interval": 1, "timeout": 900},
):
    BashSensor(task_id="any_code", bash_command=second_time("a", 7))
    BashSensor(task_id="retry_code", bash_command=second_time("b", 7), retry_exit_code=7)
    BashSensor(task_id="other_code", bash_command=second_time("c", 8), retry_exit_code=7)
    BashSensor(task_id="env", bash_command='test "$DAY" = 2024-01-01', env={"DAY": "{{ ds }}"}, timeout=0)
    DayOfWeekSensor(task_id="monday", week_day={WeekDay.MONDAY, WeekDay.FRIDAY}, use_task_logical_date=True)
    DayOfWeekSensor(task_id="sunday", week_day="Sunday", use_task_logical_date=True, timeout=0, soft_fail=True)
    PythonSensor.partial(task_id="mapped", python_callable=lambda n: n, timeout=0, soft_fail=True).expand(
        op_args=[[1], [0]]
    )
