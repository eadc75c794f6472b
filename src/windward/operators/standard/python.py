"""Operators that call a Python function."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from windward.protocol import values
from windward.sdk import parse_context
from windward.sdk.definitions.branching import BranchMixIn, SkipMixin
from windward.sdk.definitions.operator import BaseOperator, is_overridden
from windward.sdk.exceptions import InvalidArgumentError
from windward.sdk.execution.callables import call_with_context, determine_kwargs, run_to_completion
from windward.sdk.execution.context import Context
from windward.sdk.logs import register_secrets, sensitive_names
from windward.secrets.masking import may_hold_secret, secrets_of_value, secrets_of_xcom

MAX_LOGGED_RESULT = 4096


class PythonOperator(BaseOperator):
    """Calls `python_callable` with `op_args`, and with the `op_kwargs` and context keys that its signature names."""

    template_fields: Collection[str] = ("templates_dict", "op_args", "op_kwargs")
    ui_color = BLUE = "#ffefeb"
    #: The answers that `request_input` has received in this attempt, by key. None stands for a timeout.
    answers: Mapping[str, dict[str, Any] | None] = {}
    #: Empty until `execute` is called.
    _context = Context()

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Collection[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        templates_dict: Mapping[str, Any] | None = None,
        templates_exts: Sequence[str] | None = None,
        show_return_value_in_logs: bool = True,
        **kwargs: Any,
    ) -> None:
        if kwargs.pop("provide_context", None) is not None:
            parse_context.record_airflow2_usage("provide_context=", "Remove provide_context=")
        if not callable(python_callable):
            raise InvalidArgumentError(
                f"python_callable of task {kwargs.get('task_id')!r} is {python_callable!r}. "
                "Pass the function itself, without parentheses, and its arguments in op_args or op_kwargs."
            )
        super().__init__(**kwargs)
        self.python_callable = python_callable
        self.op_args = op_args or ()
        self.op_kwargs = op_kwargs or {}
        self.templates_dict = templates_dict
        self.show_return_value_in_logs = show_return_value_in_logs
        if templates_exts:
            self.template_ext = templates_exts

    def execute(self, context: Context) -> Any:
        context.update(self.op_kwargs, templates_dict=self.templates_dict)
        self._context = context
        if self._calls_with_op_kwargs:
            self.op_kwargs = self.determine_kwargs(context)
        result = self.execute_callable()
        if self.show_return_value_in_logs and result is not None:
            preview = _preview(result)
            _mask_secrets_in(result, preview)
            self.log.info("Returned: %s", preview)
        return result

    def execute_again(
        self, context: Context, answers: Mapping[str, Any], key: str, event: dict[str, Any] | None = None
    ) -> Any:
        """Resume after `request_input`: record the answer, and call the function again from its start."""
        self.answers = {**answers, key: event}
        return self.execute(context)

    def determine_kwargs(self, context: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the keyword arguments to call the function with."""
        return determine_kwargs(self.python_callable, self.op_args, context)

    @property
    def _calls_with_op_kwargs(self) -> bool:
        """Whether a subclass overrides how the function is called, and so expects all its keywords in `op_kwargs`."""
        if not is_overridden(self, "determine_kwargs") and not is_overridden(self, "execute_callable"):
            return False
        # An operator that calls the function in another interpreter chooses what it can send there.
        built_in = (cls for cls in type(self).__mro__ if cls.__module__.startswith("windward."))
        return next(cls for cls in built_in if "execute_callable" in vars(cls)) is PythonOperator

    def execute_callable(self) -> Any:
        if not self._context or self._calls_with_op_kwargs:
            result = self.python_callable(*self.op_args, **self.op_kwargs)
            return run_to_completion(result, self._context, self.python_callable)
        return call_with_context(self.python_callable, self.op_args, self._context)


class BranchPythonOperator(PythonOperator, BranchMixIn):
    """Follows the tasks whose ids the function returns, and skips the other children."""

    def choose_branch(self, context: Context) -> Any:
        return PythonOperator.execute(self, context)

    def execute(self, context: Context) -> Any:
        chosen = self.choose_branch(context) if is_overridden(self, "choose_branch") else super().execute(context)
        return self.do_branch(context, chosen)


class ShortCircuitOperator(PythonOperator, SkipMixin):
    """Skips the downstream tasks unless the function returns a true value.

    With `ignore_downstream_trigger_rules=False`, it skips only its direct children.
    """

    def __init__(self, *, ignore_downstream_trigger_rules: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_downstream_trigger_rules = ignore_downstream_trigger_rules

    def execute(self, context: Context) -> Any:
        condition = super().execute(context)
        if not condition:
            self.skip_downstream(everything=self.ignore_downstream_trigger_rules)
        return condition


def _mask_secrets_in(result: object, preview: str) -> None:
    """Register the secrets in a result for masking. Pushing its XCom does so too, but only after it is logged."""
    if may_hold_secret(preview, sensitive_names()):
        try:
            register_secrets(secrets_of_xcom("", values.encode(result), sensitive_names()))
        except values.UnencodableError:
            register_secrets(secrets_of_value(result, "", sensitive_names()))


def _preview(result: object) -> str:
    text = str(result)
    if len(text) <= MAX_LOGGED_RESULT:
        return text
    # Do not truncate: masking comes later, and would miss a secret that was cut in two.
    return f"a {type(result).__name__} of {len(text):,} characters"
