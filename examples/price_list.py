"""A price list that is published only when it has changed and passes a check. Written for Airflow 2.

Once `price_list_export` has run, edit `examples/prices.csv` in Windward's home. `price_list_publish` runs a few seconds
later, unless the content is the same or a price is missing, in which case the asset's page gives the reason.
"""

import csv
import os
from datetime import datetime

from airflow import DAG, Dataset
from airflow.decorators import task
from lib import workspace

FILE = workspace.path("prices.csv")
prices = Dataset(FILE.as_uri())


def has_every_price(dataset):
    with FILE.open(encoding="utf-8-sig") as file:
        if missing := [row["item"] for row in csv.DictReader(file) if not row["price"]]:
            raise ValueError(f"No price for {', '.join(missing)}")
    return True


with DAG("price_list_export", start_date=datetime(2024, 1, 1), schedule_interval="@once", tags=["example"]):

    @task(outlets=[prices])
    def drinks():
        FILE.write_text("item,price\ntea,3\ncoffee,4\n")

    @task(outlets=[prices])
    def cakes():
        with FILE.open("a") as file:
            file.write("scone,5\n")

    drinks() >> cakes()

when = prices.after_run().watched().changed().checked(has_every_price)
# If there is a connection to another installation, that installation's updates to the rates also trigger the DAG.
if "AIRFLOW_CONN_HEAD_OFFICE" in os.environ:
    when |= Dataset("example://shop/rates").from_instance("head_office")

with DAG("price_list_publish", start_date=datetime(2024, 1, 1), schedule=when, tags=["example"], doc_md=__doc__):

    @task
    def publish():
        print(f"Publishing {len(FILE.read_text().splitlines()) - 1} prices")

    publish()
