"""A dbt project with a task for each seed, model and test, and a report that runs after its last model."""

import os
from pathlib import Path

import duckdb
from airflow.sdk import DAG, Asset, task
from cosmos import DbtDag, ProfileConfig, ProjectConfig

PROJECT = Path(__file__).with_name("shop")
DATABASE = Path(os.environ.get("WINDWARD_HOME", "~/windward")).expanduser().resolve() / "shop.duckdb"

shop = DbtDag(
    dag_id="shop",
    schedule="@daily",
    project_config=ProjectConfig(PROJECT, env_vars={"SHOP_DATABASE": str(DATABASE)}),
    profile_config=ProfileConfig("shop", "dev", profiles_yml_filepath=PROJECT / "profiles.yml"),
    # Only one process at a time can write to a DuckDB file.
    max_active_runs=1,
    max_active_tasks=1,
)

with DAG("shop_report", schedule=[Asset(f"duckdb://{DATABASE}/shop/main/totals")]):

    @task(retries=3, retry_delay=10)
    def report():
        with duckdb.connect(DATABASE, read_only=True) as database:
            for customer, total in database.sql("select * from totals order by customer").fetchall():
                print(f"{customer} has spent {total}")

    report()
