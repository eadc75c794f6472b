"""A task loop, which a recorded home runs from Airflow 3.4 on."""

import os
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, Asset, LoopDecision, task, task_group

with DAG("refine", schedule=None):

    @task
    def start():
        return 100

    @task_group
    def work(base):
        @task(retries=1, retry_delay=timedelta(0), outlets=[Asset("s3://shop/guess")])
        def guess(base, *, loop, ti, task_state_store):
            task_state_store.set("seen", loop.index)
            ti.xcom_push("place", [loop.trajectory, loop.resumes_from_index, loop.forked_from_region_id is not None])
            if loop.index == 2 and ti.try_number == 1:
                raise RuntimeError("once")
            return [base + loop.index] * loop.index

        @task(retries=1, retry_delay=timedelta(days=1))
        def double(number, *, loop, run_id, ti):
            with open(Path(os.environ["SIGNALS"], "ran.notes"), "a", encoding="utf-8") as file:
                print("double", run_id, loop.index, ti.map_index, file=file)
            if (run_id, loop.index, ti.map_index, ti.try_number) == ("midway", 2, 1, 1):
                raise RuntimeError("until tomorrow")
            return number * 2

        double.expand(number=guess(base))

    def is_enough(loop, run_id, ti):
        last = 2 if run_id == "cleared" and loop.trajectory > 1 else 3
        return LoopDecision(loop.index >= last, f"it has {len(loop.result)}")

    @task
    def report(ti):
        return list(ti.xcom_pull("work.guess"))

    work.partial(base=start()).loop(max_iterations=5, until=is_enough) >> report()
