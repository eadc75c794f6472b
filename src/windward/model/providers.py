"""How Airflow's provider packages are named."""

import re

PACKAGE_PREFIX = "apache-airflow-providers-"
#: Folders under `airflow.providers` that several packages share.
_SHARED = frozenset({"apache", "atlassian", "cncf", "common", "dbt", "ibm", "microsoft"})


def provider_of(module: str) -> str | None:
    """The module of the provider that a module belongs to, or the folder that it shares with others."""
    parts = module.split(".")
    if parts[:2] != ["airflow", "providers"] or len(parts) < 3:
        return None
    return ".".join(parts[: 4 if parts[2] in _SHARED else 3])


def is_shared_folder(module: str) -> bool:
    return module.removeprefix("airflow.providers.") in _SHARED


def short_name(given: str) -> str:
    """As `providers add` takes it, from a package's name or a provider's module."""
    return re.sub(r"[-_.]+", "-", given.lower()).removeprefix(PACKAGE_PREFIX).removeprefix("airflow-providers-")
