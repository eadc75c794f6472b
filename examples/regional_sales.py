"""Map a task over a list of regions that is known only at run time, and total the results. Written for Airflow 3."""

from datetime import datetime

from airflow.sdk import dag, get_current_context, task


@dag(start_date=datetime(2024, 1, 1), schedule="@once", tags=["example"], doc_md=__doc__)
def regional_sales():
    @task
    def list_regions():
        return ["north", "south", "east", "west"]

    @task(map_index_template="{{ region }}")
    def count_sales(region, unit_price):
        get_current_context()["region"] = region
        return len(region) * unit_price

    @task
    def add_up(amounts):
        print(f"{sum(amounts)} in sales, from {len(amounts)} regions")

    add_up(count_sales.partial(unit_price=25).expand(region=list_regions()))


regional_sales()
