"""Airflow 3 DAGs that stop halfway, and then use what was stored before they stopped."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import DAG, NEVER_EXPIRE, Asset, BaseHook, BaseOperator, PokeReturnValue, Variable, task
from shared import GateTrigger, Price, is_open, wait_until_open

from windward import Secret, WaitFor

#: No wait may time out, however late the tests run.
CENTURIES = 200 * 365 * 86400
LARGE = [f"row {number} 행" for number in range(4600)]
TYPED = {"day": date(2024, 3, 1), "at": datetime(2024, 3, 1, 9, tzinfo=UTC), "pair": (1, 2), "raw": b"\x00\xff"}
stock, rates = Asset("s3://shop/stock"), Asset("s3://shop/rates")


@dataclass
class Order:
    item: str
    price: Price


with DAG("approval"):

    @task(multiple_outputs=True)
    def produce(scratch=None):
        (scratch / "notes.txt").write_text("kept in scratch")
        return {"typed": TYPED, "secret": Secret("xcom-secret-1"), "order": Order("차", Price(Decimal("4.50"), "KRW"))}

    @task
    def produce_large():
        return LARGE

    @task
    def consume(typed, secret, order, large, scratch=None, dag_run=None):
        assert typed == TYPED
        assert secret.reveal() == "xcom-secret-1"
        assert order == Order("차", Price(Decimal("4.50"), "KRW"))
        assert large == LARGE
        assert (scratch / "notes.txt").read_text() == "kept in scratch"
        assert dag_run.conf == {"city": "서울", "password": "conf-secret-2"}
        assert Variable.get("api_key") == "variable-secret-3"
        assert BaseHook.get_connection("Sales.db").password == "connection-secret-4"
        return "all whole"

    values, large = produce(), produce_large()
    approve = ApprovalOperator(task_id="approve", subject="Publish 주문?")
    [values, large] >> approve >> consume(values["typed"], values["secret"], values["order"], large)


class GateOperator(BaseOperator):
    def execute(self, context):
        self.defer(trigger=GateTrigger("upgraded"), method_name="resume", kwargs={"since": date(2024, 3, 1)})

    def resume(self, context, event, since):
        return f"{event['opened']} since {since.isoformat()}"


with DAG("waiting"):

    @task.sensor(mode="reschedule", poke_interval=2, timeout=CENTURIES)
    def rescheduled():
        return PokeReturnValue(is_open("upgraded"), "poked")

    @task
    def interrupted(task_state_store=None):
        if task_state_store.get("first_try") is None:
            task_state_store.set("first_try", not is_open("upgraded"), retention=NEVER_EXPIRE)
        wait_until_open("upgraded")
        return task_state_store.get("first_try")

    GateOperator(task_id="deferred")
    WaitFor(task_id="wait_for", external_dag_id="valuation", timeout=CENTURIES)
    rescheduled()
    interrupted()

with DAG("stocktaking"):

    @task(outlets=[stock])
    def count(outlet_events=None, asset_state_store=None):
        outlet_events[stock].extra = {"rows": 7}
        asset_state_store[stock].set("counted", 7)

    count()

with DAG("valuation", schedule=stock & rates):

    @task(inlets=[stock])
    def value(triggering_asset_events=None, asset_state_store=None):
        return [triggering_asset_events[stock][0].extra, asset_state_store[stock].get("counted")]

    value()
