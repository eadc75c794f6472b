"""Operators that call a function in an interpreter that is already installed."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from windward.operators.isolated.base import IsolatedOperator
from windward.sdk.context import Context
from windward.sdk.exceptions import AirflowException, InvalidArgumentError
from windward.sdk.skipping import BranchMixIn


class ExternalPythonOperator(IsolatedOperator):
    """`python` is the full path of the interpreter, such as a virtual environment's bin/python."""

    template_fields: Collection[str] = ("python", *IsolatedOperator.template_fields)
    _how_to_install = "Install it for the interpreter that python= names."

    def __init__(self, *, python: str | os.PathLike[str], expect_pendulum: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not python:
            raise InvalidArgumentError(f"Task {self.task_id!r} has python={python!r}. Give an interpreter's path.")
        self.python = python
        self.expect_pendulum = expect_pendulum

    def _interpreter(self, scratch: Path) -> str:
        path = os.fspath(self.python)
        if not os.path.isabs(path):
            problem, fix = "is not a full path", f"Write one, such as {shutil.which(path) or '/usr/bin/python3'}."
        elif os.path.isdir(path):
            problem, fix = "is a folder", f"Name the program, such as {os.path.join(path, 'bin', 'python')}."
        elif not os.path.exists(path):
            problem, fix = "does not exist", "Install it on every machine that runs this task."
        elif not os.access(path, os.X_OK):
            problem, fix = "cannot be run", "Check its permissions."
        else:
            return path
        raise AirflowException(f"python is {path!r}, which {problem}. {fix}")


class BranchExternalPythonOperator(ExternalPythonOperator, BranchMixIn):
    """Follows the tasks whose ids the function returns, and skips the other children."""

    def execute(self, context: Context) -> Any:
        return self.do_branch(context, super().execute(context))
