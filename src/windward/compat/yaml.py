"""The stand-in for `airflow.utils.yaml`, which re-exports PyYAML."""

from yaml import YAMLError, dump, safe_dump, safe_load, safe_load_all

__all__ = ["YAMLError", "dump", "safe_dump", "safe_load", "safe_load_all"]
