"""Operators that call a function in a virtual environment which they build."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from windward.operators.isolated import cache, indexes, installers
from windward.operators.isolated.base import IsolatedOperator
from windward.sdk.context import Context
from windward.sdk.exceptions import InvalidArgumentError
from windward.sdk.logs import hide
from windward.sdk.skipping import BranchMixIn


class PythonVirtualenvOperator(IsolatedOperator):
    """The environment is built for each attempt, unless there is a `venv_cache_path` to keep it in."""

    template_fields: Collection[str] = (
        *("requirements", "index_urls", "index_urls_from_connection_ids", "venv_cache_path"),
        *IsolatedOperator.template_fields,
    )
    template_ext: Sequence[str] = (".txt",)
    _how_to_install = "Add its package to requirements."

    def __init__(
        self,
        *,
        requirements: str | Iterable[str] | None = None,
        python_version: str | float | None = None,
        system_site_packages: bool = True,
        pip_install_options: Iterable[str] | None = None,
        index_urls: str | Iterable[str] | None = None,
        index_urls_from_connection_ids: str | Iterable[str] | None = None,
        venv_cache_path: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        """A requirement that ends in .txt is a file of them. The first index is the main one, and `[]` means none."""
        super().__init__(**kwargs)
        self.python_version = str(python_version) if python_version else None
        if self.python_version and not re.match(r"3(?!\d|\.[0-6]\b)", self.python_version):
            raise InvalidArgumentError(
                f"Task {self.task_id!r} has python_version={python_version!r}. Use 3.7 or later, in quotes: '3.10'."
            )
        self.requirements = _listed(requirements)
        self.system_site_packages = system_site_packages
        self.pip_install_options = _listed(pip_install_options)
        self.index_urls = None if index_urls is None else _listed(index_urls)
        self.index_urls_from_connection_ids = _listed(index_urls_from_connection_ids)
        self.venv_cache_path = os.fspath(venv_cache_path) if isinstance(venv_cache_path, Path) else venv_cache_path

    def _interpreter(self, scratch: Path) -> str:
        recipe = self._recipe()
        hide(indexes.passwords_in([*recipe.requirements, *recipe.options, *(recipe.index_urls or ())]))
        if self.venv_cache_path:
            folder = cache.cached(recipe, Path(self.venv_cache_path).expanduser().absolute(), scratch)
        else:
            installers.build(recipe, folder := scratch / "venv", scratch)
        return str(installers.python_in(folder))

    def _recipe(self) -> installers.Recipe:
        urls = [*_texts(self.index_urls), *map(indexes.index_url, _texts(self.index_urls_from_connection_ids))]
        return installers.Recipe(
            # Sorted, since a set of them comes in another order in every process.
            requirements=sorted(_texts(self.requirements)),
            python_version=self.python_version,
            system_site_packages=bool(self.system_site_packages),
            options=_texts(self.pip_install_options),
            index_urls=urls if urls or self.index_urls is not None else None,
        )


class BranchPythonVirtualenvOperator(PythonVirtualenvOperator, BranchMixIn):
    """Follows the tasks whose ids the function returns, and skips the other children."""

    def execute(self, context: Context) -> Any:
        return self.do_branch(context, super().execute(context))


def _listed(value: Any) -> list[Any]:
    if (isinstance(value, Collection) and not isinstance(value, str)) or hasattr(value, "__next__"):
        return list(value)
    return [] if value is None else [value]


def _texts(value: Any) -> list[str]:
    """Once rendered, an item can be a list: another task's result, or a native template."""
    return [text for item in _listed(value) for each in _listed(item) if (text := str(each).strip())]
