"""DAGs with one `dbt build`, and a sensor for each node."""

from datetime import timedelta

from airflow import DAG
from airflow.decorators import task
from cosmos import DbtDag, DbtTaskGroup, InvocationMode, LoadMode, ProfileConfig
from cosmos.profiles import DuckDBUserPasswordProfileMapping
from scenarios import config


def watched(name, **options):
    # This mode does not render a profile's env_var() for the URIs of assets, so the path comes from a connection.
    profile = ProfileConfig("shop", "dev", profile_mapping=DuckDBUserPasswordProfileMapping(conn_id=name))
    return config(name, "watcher", profile=profile, poke_interval=0.5, **options)


watcher = DbtDag(dag_id="watcher", schedule=None, **watched("watcher", load=LoadMode.DBT_LS))
bad_model = DbtDag(dag_id="watcher_bad_model", schedule=None, **watched("watcher_bad_model", fault="model"))
bad_test = DbtDag(dag_id="watcher_bad_test", schedule=None, **watched("watcher_bad_test", fault="test"))

# Once the producer has ended, the retry of a sensor runs its model itself.
retried = DbtDag(
    dag_id="watcher_retried",
    schedule=None,
    default_args={"retries": 5, "retry_delay": timedelta(seconds=2)},
    **watched("watcher_retried", fault="first_try", execution={"setup_operator_args": {"retries": 0}}),
)

with DAG("watcher_group", schedule=None):
    poking = watched("watcher_group", deferrable=False, execution={"invocation_mode": InvocationMode.SUBPROCESS})
    shop = DbtTaskGroup(group_id="shop", **poking)
    task(lambda: None, task_id="before")() >> shop >> task(lambda: None, task_id="after")()
