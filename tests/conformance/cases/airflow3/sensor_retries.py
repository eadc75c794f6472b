"""An error in poke uses a retry but a timeout does not, in either mode; back-off; PokeReturnValue only when done."""

from datetime import datetime, timedelta

import probe
from airflow.sdk import DAG, PokeReturnValue, task

RETRY = {"retries": 1, "retry_delay": timedelta(seconds=5)}

with DAG("a3_sensor_retries", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task.sensor(poke_interval=1, timeout=900)
    def flaky(ti=None):
        poke = probe.count(ti.task_id)
        probe.record(ti.task_id, [poke, ti.try_number])
        if poke == 2:
            raise ValueError("second poke")
        return PokeReturnValue(poke == 3, xcom_value=f"poke {poke}")

    @task.sensor(poke_interval=1)
    def never(ti=None):
        probe.record(f"{ti.task_id} tries", ti.try_number, once=True)
        return False

    @task.sensor(poke_interval=1, timeout=900, exponential_backoff=True, max_wait=timedelta(seconds=2))
    def backs_off():
        return "truthy" if probe.count("backs_off") == 4 else ""

    @task
    def read(ti=None):
        probe.record("xcoms", [ti.xcom_pull(name) for name in ("poke", "reschedule", "backs_off")])

    [
        flaky.override(task_id="poke", **RETRY)(),
        flaky.override(task_id="reschedule", mode="reschedule", poke_interval=10, **RETRY)(),
        backs_off(),
    ] >> read()
    never.override(task_id="reschedule_timeout", mode="reschedule", poke_interval=10, timeout=2, **RETRY)()
    never.override(task_id="execution_timeout", timeout=900, execution_timeout=timedelta(seconds=3), **RETRY)()
