"""A shop's pipelines, with the troubles that real ones have."""

import logging
import random
import time
from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, Label, Param, TaskGroup, task

log = logging.getLogger(__name__)

TODAY = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
orders, stock, rates = Asset("s3://shop/orders"), Asset("s3://shop/stock"), Asset("s3://finance/rates")
revenue = Asset("warehouse://marts/revenue")


def age(context):
    return (TODAY - (context.get("logical_date") or TODAY)).days


@task
def work(seconds=0.1, **context):
    dice = random.Random(context["ti"].task_id + str(age(context)))
    log.info("Reading the partition of %s", context.get("ds"))
    time.sleep(seconds * dice.uniform(0.6, 1.6))
    log.info("Wrote %s rows", f"{dice.randrange(10_000, 90_000):,}")
    return {"rows": dice.randrange(10_000, 90_000), "path": f"s3://shop/{context['ti'].task_id}/part-0.parquet"}


with DAG(
    "daily_sales",
    description="Orders and payments, from the shop's databases to the revenue mart",
    doc_md="""
    # Daily sales

    Builds the **revenue mart** that finance reads each morning.

    | Source | Owner | Ready by |
    |---|---|--:|
    | Orders | shop | 00:20 |
    | Payments | billing | 00:45 |

    If `convert_currency` fails, look for a new currency in the rates feed first.
    """,
    schedule="0 0 * * *",
    start_date=TODAY - timedelta(days=43),
    catchup=True,
    max_active_runs=4,
    tags=["sales", "core"],
    default_args={"owner": "data-eng", "retry_delay": timedelta(seconds=0.3)},
    params={
        "mode": Param("incremental", enum=["incremental", "full"], description="A full load takes about an hour."),
        "batch_size": Param(5000, type="integer", minimum=1),
        "notify": Param(True, type="boolean", title="Tell finance when it is done"),
    },
):
    with TaskGroup("extract") as extract:

        @task(retries=2)
        def payments(ti, **context):
            """Pulls the day's charges from the billing API, which drops a connection now and then."""
            time.sleep(0.15)
            if age(context) in (5, 19, 33) and ti.try_number == 1:
                raise ConnectionError("billing.internal closed the connection")

        work.override(task_id="orders", outlets=[orders])(0.25)
        work.override(task_id="customers")()
        payments()

    @task
    def convert_currency(**context):
        takings = {"CHF" if age(context) in (0, 1, 12) else "EUR": 1_204_118}
        log.info("Converting 48,211 orders to USD")
        log.warning("312 orders have no country, and keep the shop's currency")
        rates = {"EUR": 1.08, "KRW": 0.00072, "USD": 1.0}
        total = 0.0
        for currency, amount in takings.items():
            total += amount * rates[currency]
        return round(total)

    @task
    def by_region(region, **context):
        time.sleep(0.1)
        if (age(context), region) == (26, "apac"):
            raise TimeoutError("the warehouse did not answer in 300 s")

    @task.branch
    def is_month_end(**context):
        return "close_the_books" if age(context) % 14 == 3 else "refresh_dashboards"

    with TaskGroup("checks") as checks:
        work.override(task_id="row_counts")(0.05)
        work.override(task_id="totals_match_ledger")()

    publish = BashOperator(
        task_id="publish", bash_command="echo publishing {{ ds }} as {{ params.mode }}", outlets=[revenue]
    )
    branch, done = is_month_end(), EmptyOperator(task_id="done", trigger_rule="none_failed_min_one_success")
    extract >> convert_currency() >> by_region.expand(region=["amer", "apac", "emea"]) >> checks >> publish >> branch
    branch >> Label("yes") >> work.override(task_id="close_the_books")(0.4) >> done
    branch >> Label("no") >> work.override(task_id="refresh_dashboards")() >> done

for dag_id, schedule, days, owner, tags, outlets in [
    ("clickstream_hourly", "@hourly", 1, "web", ["events"], []),
    ("inventory_snapshot", "30 5 * * *", 16, "supply", ["core"], [stock]),
    ("customer_lifetime_value_model_retraining_weekly", "0 3 * * 1", 70, "ml", ["ml", "weekly"], []),
    ("crm_export", "0 7 * * 1-5", 12, "growth", ["export"], []),
    ("일별_정산_집계", "0 1 * * *", 9, "정산팀", ["정산"], []),
]:
    with DAG(
        dag_id,
        schedule=schedule,
        start_date=TODAY - timedelta(days),
        catchup=True,
        tags=tags,
        default_args={"owner": owner},
    ):
        work.override(task_id="read")(0.02) >> work.override(task_id="write", outlets=outlets)(0.02)

with DAG("finance_report", schedule=revenue & stock & rates, tags=["finance"], default_args={"owner": "finance"}):
    work.override(task_id="build_pdf")()

with DAG("search_index", schedule=[orders], max_active_runs=1, default_args={"owner": "web"}):
    work.override(task_id="reindex")(0.3)

with DAG(
    "fx_rates",
    schedule="@hourly",
    start_date=TODAY - timedelta(364),
    catchup=True,
    is_paused_upon_creation=True,
    tags=["finance"],
    default_args={"owner": "finance"},
):
    work.override(task_id="fetch", outlets=[rates])()
