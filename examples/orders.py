"""A producer that exports orders every minute, and a report that runs after each export. Written for Airflow 3."""

import csv
import random
from datetime import datetime

from airflow.sdk import DAG, Asset, task
from lib import workspace

orders = Asset("example://shop/orders")

with DAG("orders_export", start_date=datetime(2024, 1, 1), schedule="* * * * *", tags=["example"], doc_md=__doc__):

    @task(outlets=[orders])
    def export(ts_nodash=None, outlet_events=None):
        made_up = random.Random(ts_nodash)
        rows = [(number, made_up.randint(5, 200)) for number in range(made_up.randint(3, 12))]
        # Write to a temporary file and rename it, so that a reader never sees a partial file.
        draft = workspace.path("orders.csv.part")
        with draft.open("w", newline="") as file:
            csv.writer(file).writerows([("order", "amount"), *rows])
        draft.replace(workspace.path("orders.csv"))
        outlet_events[orders].extra = {"rows": len(rows)}

    export()

with DAG("orders_report", schedule=[orders], tags=["example"], doc_md=__doc__):

    @task
    def report(triggering_asset_events=None):
        announced = triggering_asset_events[orders][-1].extra["rows"]
        with workspace.path("orders.csv").open() as file:
            revenue = sum(int(row["amount"]) for row in csv.DictReader(file))
        print(f"{announced} orders, {revenue} in revenue")

    report()
