"""Operators that call a function in another interpreter."""

from windward.operators.isolated.decorators import (
    BranchExternalPythonDecoratedOperator,
    BranchPythonVirtualenvDecoratedOperator,
    ExternalPythonDecoratedOperator,
    PythonVirtualenvDecoratedOperator,
)
from windward.operators.isolated.external import BranchExternalPythonOperator, ExternalPythonOperator
from windward.operators.isolated.installers import is_venv_installed
from windward.operators.isolated.virtualenv import BranchPythonVirtualenvOperator, PythonVirtualenvOperator

__all__ = [
    "BranchExternalPythonDecoratedOperator",
    "BranchExternalPythonOperator",
    "BranchPythonVirtualenvDecoratedOperator",
    "BranchPythonVirtualenvOperator",
    "ExternalPythonDecoratedOperator",
    "ExternalPythonOperator",
    "PythonVirtualenvDecoratedOperator",
    "PythonVirtualenvOperator",
    "is_venv_installed",
]
