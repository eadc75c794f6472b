"""Find the arguments that providers' operators have lost between two eras, by reading their source."""

import ast
import warnings
from collections.abc import Iterator
from pathlib import Path

from windward.sdk.definitions.operator import argument_names
from windward.sdk.definitions.sensors import BaseSensorOperator

_OPERATOR_FOLDERS = {"operators", "sensors", "transfers"}


def operator_arguments(folder: Path) -> dict[str, set[str]]:
    """Return the named arguments of each operator in a folder of providers, with those of its bases."""
    classes = {}
    for file in sorted(folder.rglob("*.py")):
        if _OPERATOR_FOLDERS.intersection(file.relative_to(folder).parts):
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(file.read_bytes())
            classes |= {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}

    def arguments(name, subclasses=()):
        if name not in classes or name in subclasses:
            return set()
        inits = [node for node in classes[name].body if getattr(node, "name", None) == "__init__"]
        found = {argument.arg for init in inits for argument in (*init.args.args[1:], *init.args.kwonlyargs)}
        for base in classes[name].bases:
            found |= arguments(ast.unparse(base).partition("[")[0], (*subclasses, name))
        return found

    return {name: arguments(name) for name in classes}


def lost_arguments(old: dict[str, set[str]], new: dict[str, set[str]]) -> Iterator[tuple[str, str]]:
    """Yield each operator that both eras have, with each argument that it no longer takes."""
    for name in sorted(old.keys() & new.keys()):
        for argument in sorted(old[name] - new[name] - argument_names(BaseSensorOperator)):
            yield name, argument
