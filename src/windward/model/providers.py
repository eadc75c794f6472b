"""Conversion between the package, module and short names of Airflow providers."""

import re

PACKAGE_PREFIX = "apache-airflow-providers-"
#: Namespaces under `airflow.providers` that several packages share.
_SHARED = frozenset({"apache", "atlassian", "cncf", "common", "dbt", "ibm", "microsoft"})


def provider_of(module: str) -> str | None:
    """Return the top module of the provider that `module` belongs to, or None if it is not in a provider.

    For a shared namespace such as `airflow.providers.common`, return the namespace itself.
    """
    parts = module.split(".")
    if parts[:2] != ["airflow", "providers"] or len(parts) < 3:
        return None
    return ".".join(parts[: 4 if parts[2] in _SHARED else 3])


def is_shared_folder(module: str) -> bool:
    """Return whether the module is a namespace that several providers share."""
    return module.removeprefix("airflow.providers.") in _SHARED


def short_name(given: str) -> str:
    """Return a provider's short name, such as `cncf-kubernetes`, from its package or module name."""
    return re.sub(r"[-_.]+", "-", given.lower()).removeprefix(PACKAGE_PREFIX).removeprefix("airflow-providers-")
