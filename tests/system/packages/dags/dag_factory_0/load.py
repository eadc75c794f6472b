"""Builds Airflow DAGs from the YAML files of the DAG folder."""

import steps  # noqa: F401
from dagfactory import load_yaml_dags

load_yaml_dags(globals_dict=globals())
