"""BaseXCom's reads and writes, an async operator, and the tasks that give a DAG its result."""

# trigger: a3_sdk_classes --run-id once --logical-date 2024-02-01T00:00:00+00:00
import probe
from airflow.sdk import DAG, BaseAsyncOperator, BaseXCom, dag, result, task


def seen(action):
    try:
        return action()
    except Exception as error:
        return type(error).__name__


class Awaits(BaseAsyncOperator):
    async def aexecute(self, context):
        where = {"dag_id": self.dag_id, "task_id": self.task_id, "run_id": context["run_id"]}
        await BaseXCom.aset("own", [1], **where)
        probe.record("async", [self.is_async, await BaseXCom.aget_one(key="own", **where)])
        return "awaited"


with DAG("a3_sdk_classes") as graph:

    @task
    def mapped(number):
        return number

    @result
    @task
    def read(ti=None):
        run = {"dag_id": ti.dag_id, "run_id": ti.run_id}
        probe.record("one", BaseXCom.get_one(key=BaseXCom.XCOM_RETURN_KEY, task_id="awaits", **run))
        probe.record("index", BaseXCom.get_one(key="return_value", task_id="mapped", map_index=1, **run))
        probe.record("no index", BaseXCom.get_one(key="return_value", task_id="mapped", **run))
        probe.record("all", BaseXCom.get_all(key="return_value", task_id="mapped", **run))
        probe.record("all of none", BaseXCom.get_all(key="nope", task_id="mapped", **run))
        BaseXCom.set("own", {"a": 1}, task_id="read", **run)
        probe.record("set", [ti.xcom_pull(key="own"), BaseXCom.get_value(ti_key=ti, key="own")])
        return 1

    numbers = mapped.expand(number=[5, 6])
    [Awaits(task_id="awaits"), numbers] >> read()
    probe.parsed("added", graph.add_result(numbers) is numbers)
    probe.parsed("a key", seen(lambda: graph.add_result(numbers["key"])))
    probe.parsed("a function", seen(lambda: result(lambda: 1)))
    probe.parsed("results", {each.task_id: seen(lambda each=each: each.returns_dag_result) for each in graph.tasks})


@dag
def a3_sdk_classes_returning():
    return task(lambda: 1, task_id="last")()


probe.parsed("returned", seen(lambda: a3_sdk_classes_returning().get_task("last").returns_dag_result))
