"""Find the libraries that a task's function imports before it does anything else, so that they can be preloaded."""

import dis
import functools
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from types import CodeType, FunctionType
from typing import Any

from windward.model.spec import Policy
from windward.operators.standard.python import PythonOperator
from windward.operators.standard.sensors import PythonSensor
from windward.operators.virtualenv.operators import IsolatedOperator
from windward.sdk import policies, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.mapping import MappedOperator
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.parse_context import is_library

#: The instructions of import statements, and those that can come before them and run no code.
_IMPORT_OPCODES = frozenset(
    """
    CACHE COPY_FREE_VARS EXTENDED_ARG IMPORT_FROM LOAD_CONST LOAD_SMALL_INT MAKE_CELL NOP POP_TOP RESUME STORE_DEREF
    STORE_FAST SWAP
    """.split()  # noqa: SIM905
)
#: The arguments of an operator that give it user code to run before its function.
_PRE_EXECUTE_ARGUMENTS = ("pre_execute", "on_execute_callback")
_POLICIES_IN_TASKS = (Policy.DAG, Policy.TASK, Policy.TASK_INSTANCE, Policy.CONTEXT_VARIABLES)


def libraries_by_task(dag: DAG) -> dict[str, list[str]]:
    """Return the libraries that may be imported ahead of each task, leaving out tasks that have none.

    No user code may run between the DAG file and those imports, since it could set a variable that a library reads.
    """
    has_policies = any(map(policies.is_defined, _POLICIES_IN_TASKS))
    if has_policies or dag.user_defined_macros or dag.user_defined_filters or runtime.settings().core.has_xcom_backend:
        return {}
    found = {}
    for task in dag.tasks:
        if (function := _first_user_code(task)) and (libraries := _leading_libraries(function.__code__)):
            found[str.__str__(task.task_id)] = libraries
    return found


def _first_user_code(task: BaseOperator) -> FunctionType | None:
    """Return the task's Python function if that is the first code of the user's that the task runs."""
    if isinstance(task, MappedOperator):
        arguments = {name: values for known in task.known_arguments() for name, values in known.items()}
        kind, function = task.operator_class, task.partial_kwargs.get("python_callable")
        has_earlier_code = any(any(arguments.get(name, ())) for name in _PRE_EXECUTE_ARGUMENTS)
    else:
        kind, function = type(task), getattr(task, "python_callable", None)
        has_earlier_code = bool(task._pre_execute_hook or task.has_callback_for("execute"))
    is_built_in = kind.__module__.startswith("windward.") and issubclass(kind, PythonOperator | PythonSensor)
    if has_earlier_code or not is_built_in or issubclass(kind, IsolatedOperator):
        return None
    return function if type(function) is FunctionType else None


@functools.cache
def _leading_libraries(code: CodeType) -> list[str]:
    libraries = []
    for module in _leading_imports(code):
        package = module.partition(":")[0].partition(".")[0]
        if package in sys.stdlib_module_names:
            continue
        if package not in ("airflow", "windward") and not _is_installed(package):
            break  # The user's module can do anything.
        if not _is_imported(module):
            libraries.append(module)
    return libraries


def _is_imported(library: str) -> bool:
    module, _, member = library.partition(":")
    return module in sys.modules and (not member or member in vars(sys.modules[module]))


def _is_installed(package: str) -> bool:
    spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else find_spec(package)
    if not spec:
        return False
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or ()
    return bool(places) and all(map(is_library, places))


def _leading_imports(code: CodeType) -> Iterator[str]:
    """Yield what a function imports first, as `module` or `module:member`. A function need not have its source."""
    constants: list[Any] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME" and constants[-2] == 0:  # The level of an absolute import.
            members = constants[-1]
            yield from [f"{instruction.argval}:{member}" for member in members] if members else [instruction.argval]
        elif instruction.opname not in _IMPORT_OPCODES:
            return
        elif instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(instruction.argval)
