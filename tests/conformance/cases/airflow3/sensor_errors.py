"""What soft_fail, silent_fail and never_fail make of each kind of exception from poke."""

from datetime import datetime

import probe
from airflow.providers.standard.sensors.python import PythonSensor
from airflow.sdk import DAG, BaseSensorOperator
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException

ERRORS = {"value": ValueError, "airflow": AirflowException, "fail": AirflowFailException}


class Raises(BaseSensorOperator):
    def __init__(self, *, error, **kwargs):
        super().__init__(poke_interval=0.1, timeout=900, **kwargs)
        self.error = error

    def poke(self, context):
        if probe.count(self.task_id) == 1:
            raise self.error("first poke")
        return True


with DAG("a3_sensor_errors", start_date=datetime(2024, 1, 1), schedule="@once"):
    for flag in ("soft_fail", "silent_fail", "never_fail"):
        for name, error in ERRORS.items():
            Raises(task_id=f"{flag}_{name}", error=error, **{flag: True})
    Raises(task_id="silent_fail_skip", error=AirflowSkipException, silent_fail=True)
    for flag in ("silent_fail", "never_fail"):
        PythonSensor(task_id=f"{flag}_timeout", python_callable=lambda: False, timeout=0, **{flag: True})
