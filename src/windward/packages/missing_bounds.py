"""Upper bounds that older packages need and do not declare, because the library that breaks them came out later."""

from collections.abc import Iterator

from packaging.requirements import Requirement

from windward.packages.airflow_extras import PROVIDER_PREFIX
from windward.packages.distributions import Installed, is_satisfied
from windward.packages.requirements import Entry

#: Versions of a package, and the versions of a library with which they can be imported.
_BOUNDS = {
    f"{PROVIDER_PREFIX}ssh<4.1.3": "paramiko<4",
    f"{PROVIDER_PREFIX}microsoft-azure<15": "azure-batch<15",
    "snowflake-sqlalchemy<=1.11.1": "sqlalchemy<2.1",
    "numpy<2": "pyarrow<26",
}


def broken_bounds(installed: Installed) -> Iterator[Entry]:
    """Yield a constraint for each installed library that is too new for an installed package."""
    for versions, bound in _BOUNDS.items():
        package, library = Requirement(versions), Requirement(bound)
        if is_satisfied(package, installed) and library.name in installed and not is_satisfied(library, installed):
            yield Entry.of(library, f"{package.name} {installed[package.name].version}")
