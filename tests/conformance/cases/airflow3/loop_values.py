"""What the tasks of a loop, its condition and the tasks after it can read."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG, LoopDecision, get_current_context, task, task_group

with DAG("a3_loop_values", start_date=datetime(2024, 1, 1), schedule="@once") as dag:

    @task
    def seed():
        return 5

    @task(multiple_outputs=True)
    def double(first, *, loop, ti, task_state_store):
        probe.record("double", [loop.index, loop.max_iterations, loop.previous, ti.map_index, ti.try_number])
        probe.record("state of the iteration", task_state_store.get("seen"))
        task_state_store.set("seen", loop.index)
        probe.record("result before it exists", loop.result)
        ti.xcom_push("pushed", f"pushed {loop.index}")
        probe.record("own pull", ti.xcom_pull(key="pushed"))
        return {"value": 2 * (loop.previous or first)}

    @task
    def forward(value, ti=None):
        probe.record("pull", ti.xcom_pull("grow.double"))
        probe.record("pull by index", ti.xcom_pull("grow.double", key="pushed", map_indexes=-1))
        probe.record("pull inside and outside", ti.xcom_pull(["seed", "grow.double"]))
        probe.record("context", [get_current_context()["loop"].index, ti.loop.index])
        return value

    def is_large(loop, ti):
        """Stop from 40 on."""
        probe.record("until", [loop.index, loop.result, loop.previous, ti.task_id])
        return LoopDecision(stop=loop.result >= 40, reason=f"it is {loop.result}")

    @task_group
    def grow(first):
        forward(double(first)["value"])

    @task
    def after(values, ti=None, **context):
        probe.record("after", [list(values), "loop" in context, ti.loop])
        probe.record("pull from outside", list(ti.xcom_pull("grow.forward")))
        probe.record("pull a key from outside", list(ti.xcom_pull("grow.double", key="pushed")))
        probe.record("pull a missing key from outside", list(ti.xcom_pull("grow.double", key="missing")))
        probe.record("pull several from outside", ti.xcom_pull(["seed", "grow.forward"]))

    group = grow.partial(first=seed()).loop(max_iterations=5, until=is_large)
    after(dag.get_task("grow.forward").output)
    probe.parsed("group", [group.group_id, group.max_iterations, group.gate_task_id, group.terminal_task_id])
    probe.edges(dag)

with DAG("a3_loop_classic", start_date=datetime(2024, 1, 1), schedule="@once") as classic:

    def note(text, loop):
        probe.record("classic", [text, loop.index])

    @task_group
    def count():
        echo = BashOperator(task_id="echo", bash_command="echo {{ loop.index }} of {{ loop.max_iterations }}")
        last = EmptyOperator(task_id="last")
        PythonOperator(task_id="note", python_callable=note, op_args=[echo.output]) >> last

    @task_group
    def again():
        @task
        def collect(*, loop, ti):
            probe.record("other loop", [loop.index, list(ti.xcom_pull("twice.echo"))])

        collect()

    first = count.override(group_id="twice").loop(max_iterations=2)
    second = again.loop(max_iterations=3, until=lambda loop: loop.index == 2)
    EmptyOperator(task_id="start") >> first >> second >> EmptyOperator(task_id="end")
    probe.edges(classic)
