"""DAGs with a dbt command for each node, in Airflow's own environment or in a virtual environment."""

import os
from datetime import timedelta

from airflow import DAG
from airflow.decorators import task
from cosmos import DbtDag, DbtTaskGroup, LoadMode
from scenarios import DATA, config

RETRY = {"retries": 1, "retry_delay": timedelta(seconds=1)}

local = DbtDag(dag_id="local", schedule=None, **config("local", load=LoadMode.DBT_LS))
bad_model = DbtDag(dag_id="bad_model", schedule=None, default_args=RETRY, **config("bad_model", fault="model"))
bad_test = DbtDag(dag_id="bad_test", schedule=None, **config("bad_test", fault="test"))

with DAG("retried_group", schedule=None, default_args=RETRY):
    shop = DbtTaskGroup(group_id="shop", **config("retried_group", fault="first_try"))
    task(lambda: None, task_id="before")() >> shop >> task(lambda: None, task_id="after")()

in_virtualenv = config(
    "virtualenv",
    "virtualenv",
    execution={"virtualenv_dir": DATA / "dbt_venv"},
    py_requirements=os.environ["SHOP_REQUIREMENTS"].split(),
)
virtualenv = DbtDag(dag_id="virtualenv", schedule=None, **in_virtualenv)
