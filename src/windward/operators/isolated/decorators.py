"""The operators behind `@task.virtualenv`, `@task.external_python` and their branching kinds."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from windward.operators.isolated.external import BranchExternalPythonOperator, ExternalPythonOperator
from windward.operators.isolated.virtualenv import BranchPythonVirtualenvOperator, PythonVirtualenvOperator
from windward.sdk.decorators import DecoratedOperator


class _SendsTheFunction(DecoratedOperator):
    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Collection[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        call: dict[str, Any] = {"python_callable": python_callable, "op_args": op_args, "op_kwargs": op_kwargs}
        super().__init__(kwargs_to_upstream=call, **call, **kwargs)


class PythonVirtualenvDecoratedOperator(_SendsTheFunction, PythonVirtualenvOperator):
    custom_operator_name = "@task.virtualenv"
    template_fields: Collection[str] = PythonVirtualenvOperator.template_fields


class BranchPythonVirtualenvDecoratedOperator(_SendsTheFunction, BranchPythonVirtualenvOperator):
    custom_operator_name = "@task.branch_virtualenv"
    template_fields: Collection[str] = PythonVirtualenvOperator.template_fields


class ExternalPythonDecoratedOperator(_SendsTheFunction, ExternalPythonOperator):
    custom_operator_name = "@task.external_python"
    template_fields: Collection[str] = ExternalPythonOperator.template_fields


class BranchExternalPythonDecoratedOperator(_SendsTheFunction, BranchExternalPythonOperator):
    custom_operator_name = "@task.branch_external_python"
    template_fields: Collection[str] = ExternalPythonOperator.template_fields
