"""Values passed between tasks: by return value, by key, and into a shell command. Written for Airflow 3."""

from datetime import date, datetime
from decimal import Decimal

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import Param, dag, task


@dag(
    start_date=datetime(2024, 1, 1),
    schedule="@once",
    params={"tax_percent": Param(10, type="integer", minimum=0, maximum=100)},
    tags=["example"],
    doc_md=__doc__,
)
def xcom_tour():
    @task
    def take_order(ti=None) -> dict:
        ti.xcom_push("placed_on", date(2024, 5, 6))
        return {"customer": "Harbour Café", "prices": [Decimal("4.50"), Decimal("12.00")]}

    @task
    def add_up(prices, params=None):
        return sum(prices) * (100 + params["tax_percent"]) / 100

    @task
    def write_receipt(customer, total, ti=None):
        placed_on = ti.xcom_pull(task_ids="take_order", key="placed_on")
        return f"{customer} owes {total:.2f} for {placed_on:%A %d %B}"

    order = take_order()
    receipt = write_receipt(order["customer"], add_up(order["prices"]))
    # Pass the value in the environment, where it stays text. In the command itself, the shell would execute it.
    BashOperator(task_id="print_receipt", bash_command='echo "$RECEIPT"', env={"RECEIPT": receipt})


xcom_tour()
