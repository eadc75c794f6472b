"""The operators behind `@task.virtualenv`, `@task.external_python` and their branching kinds."""

from collections.abc import Collection

from windward.operators.isolated.external import BranchExternalPythonOperator, ExternalPythonOperator
from windward.operators.isolated.virtualenv import BranchPythonVirtualenvOperator, PythonVirtualenvOperator
from windward.sdk.task_decorator import PassesTheFunction


class PythonVirtualenvDecoratedOperator(PassesTheFunction, PythonVirtualenvOperator):
    custom_operator_name = "@task.virtualenv"
    template_fields: Collection[str] = PythonVirtualenvOperator.template_fields


class BranchPythonVirtualenvDecoratedOperator(PassesTheFunction, BranchPythonVirtualenvOperator):
    custom_operator_name = "@task.branch_virtualenv"
    template_fields: Collection[str] = PythonVirtualenvOperator.template_fields


class ExternalPythonDecoratedOperator(PassesTheFunction, ExternalPythonOperator):
    custom_operator_name = "@task.external_python"
    template_fields: Collection[str] = ExternalPythonOperator.template_fields


class BranchExternalPythonDecoratedOperator(PassesTheFunction, BranchExternalPythonOperator):
    custom_operator_name = "@task.branch_external_python"
    template_fields: Collection[str] = ExternalPythonOperator.template_fields
