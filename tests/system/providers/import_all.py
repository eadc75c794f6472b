"""Import every module of the providers in the arguments, and every moved name. Print the failures as JSON.

This runs in the environment that has the real providers.
"""

import importlib
import json
import sys
import warnings
from pathlib import Path

import airflow.providers

from windward.compat.finder import moved_modules
from windward.compat.import_hints import is_provider_installed
from windward.compat.names import provider_of, short_name
from windward.runner.failures import failure_from_exception

KINDS = {"hooks", "operators", "sensors", "triggers", "transfers", "notifications", "decorators", "secrets", "links"}

warnings.simplefilter("ignore")
[folder] = map(Path, airflow.providers.__path__)
NAMED = {*sys.argv[1:]}
paths = (file.relative_to(folder).with_suffix("").parts for file in sorted(folder.rglob("*.py")))
modules = [".".join(["airflow.providers", *parts]) for parts in paths if KINDS & {*parts} and parts[-1] != "__init__"]
modules = [module for module in modules if short_name(provider_of(module)) in NAMED]
failed, moved = {}, {}
for module in modules:
    try:
        importlib.import_module(module)
    except Exception as error:
        failed[module] = f"{type(error).__name__}: {error}"
for module, alias in moved_modules().items():
    for name, (target, _) in [*alias.names.items(), *(("__all__", (whole, "")) for whole in alias.whole)]:
        needed = provider_of(module) or provider_of(target)
        if target not in failed and (not needed or is_provider_installed(needed)):
            try:
                getattr(importlib.import_module(module), name)
                moved[f"{module}.{name}"] = None
            except Exception as error:
                moved[f"{module}.{name}"] = str(failure_from_exception(error))
print(json.dumps({"modules": modules, "failed": failed, "moved": moved}))
