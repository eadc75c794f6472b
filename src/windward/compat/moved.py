"""The rows of `moved.txt`, indexed by the old module paths. An installed module or name of that path comes first."""

import functools
from pathlib import Path

from windward.compat.table import Alias
from windward.model.providers import provider_of


@functools.cache
def successors() -> dict[str, Alias]:
    table: dict[str, Alias] = {}
    for line in Path(__file__).with_name("moved.txt").read_text("utf-8").splitlines():
        if line.startswith("#"):
            continue
        old, new, *listed = line.split()
        table.setdefault(path := _in_full(old), Alias()).add(_in_full(new), listed)
        # A provider's own folders are left out, so that one which is not installed is seen to be missing.
        while (path := path.rpartition(".")[0]) not in ("airflow", provider_of(path)):
            table.setdefault(path, Alias())
    return table


def _in_full(module: str) -> str:
    if module.startswith("windward."):
        return module
    return f"airflow.providers{module}" if module.startswith(".") else f"airflow.{module}"
