"""A consumer for each model of each DAG."""

import os

from airflow.sdk import DAG, Asset, task

for name in os.environ["SHOP_DAGS"].split():
    database = f"duckdb://{os.environ['SHOP_DATA']}/{name}.duckdb"
    for model in ("orders", "totals"):
        # The Cosmos of Airflow 2 joins the parts of a table's name with dots.
        table = Asset(f"{database}/{name}/main/{model}") | Asset(f"{database}/{name}.main.{model}")
        with DAG(f"{name}.{model}", schedule=table):
            task(lambda: None, task_id="report")()
