"""Human-in-the-loop operators: tasks that ask a user a question, and wait for the answer."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import Any

from windward.model.errors import suggestion
from windward.model.states import TaskState
from windward.model.waits import QuestionWait
from windward.operators.standard.python import PythonOperator
from windward.sdk import dates, parse_context
from windward.sdk.arguments import iterable_to_list
from windward.sdk.definitions.branching import BranchMixIn, SkipMixin
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.definitions.params import ParamsDict
from windward.sdk.exceptions import AirflowException, InvalidArgumentError
from windward.sdk.execution.context import Context, get_current_context
from windward.sdk.execution.task_instance import TaskInstance, task_instance_url
from windward.sdk.triggers import TaskSuspended

#: The context key under which the notifiers of `request_input` find its operator.
_OPERATOR_KEY = "_question"


class HITLTriggerEventError(Exception):
    """Waiting for an answer has failed."""


class HITLTimeoutError(HITLTriggerEventError):
    """Nobody answered in time, and the task has no defaults."""


class HITLRejectException(AirflowException):
    """An approval with `fail_on_reject` was rejected."""


class HITLOperator(BaseOperator):
    """Asks a user to choose from `options` and to fill in `params`. After a timeout it uses `defaults`, if given."""

    template_fields: Collection[str] = ("subject", "body")

    def __init__(
        self,
        *,
        subject: str,
        options: Sequence[str],
        body: str | None = None,
        defaults: str | Sequence[str] | None = None,
        multiple: bool = False,
        params: Mapping[str, Any] | None = None,
        notifiers: Any = None,
        assigned_users: Any = None,
        response_timeout: timedelta | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.subject, self.body = subject, body
        self.options = list(options)
        self.defaults = iterable_to_list(defaults) or None
        self.multiple = multiple
        #: The fields that the user fills in. They are kept apart from `params`, which the run's conf overrides.
        self.form = ParamsDict(params)
        self.notifiers = iterable_to_list(notifiers)
        is_one_user = isinstance(assigned_users, Mapping)
        self.assigned_users = [assigned_users] if is_one_user else iterable_to_list(assigned_users)
        self.response_timeout = response_timeout or self.execution_timeout
        self.execution_timeout = self.execution_timeout if response_timeout else None
        if not self.options or not set(self.defaults or ()).issubset(self.options):
            raise InvalidArgumentError(
                f"Task {self.task_id!r} needs some options, and its defaults must be among them."
            )
        if len(self.defaults or ()) > 1 and not multiple:
            raise InvalidArgumentError(f"Task {self.task_id!r} has several defaults. Keep one, or set multiple=True.")

    def execute(self, context: Context) -> Any:
        raise self._ask(context, "_answered")

    def _ask(self, context: Context, method: str, **kwargs: Any) -> TaskSuspended:
        """Call the notifiers, and return the exception that suspends the task until `method` can get the answer."""
        for notifier in self.notifiers:
            notifier(context)
        wait = QuestionWait(
            subject=str(self.subject),
            body=str(self.body or ""),
            options=tuple(map(str, self.options)),
            defaults=tuple(self.defaults or ()),
            multiple=self.multiple,
            params={name: self.form.get_param(name).spec() for name in self.form},
            users=tuple(
                str(user.get("name") or user["id"]) if isinstance(user, Mapping) else user
                for user in self.assigned_users
            ),
        )
        timeout_at = dates.to_stdlib_utc(dates.utcnow() + self.response_timeout) if self.response_timeout else None
        return TaskSuspended(wait, TaskState.AWAITING_INPUT, timeout_at, method=method, kwargs=kwargs)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        return event

    def generate_link_to_ui(
        self,
        *,
        task_instance: TaskInstance,
        base_url: str | None = None,
        options: str | Sequence[str] | None = None,
        params_input: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the URL of the page for answering, with `options` and `params_input` filled in."""
        chosen = iterable_to_list(options)
        for kind, given, known in (("option", chosen, self.options), ("param", params_input or (), self.form)):
            for name in given:
                if name not in known:
                    fix = suggestion(str(name), known, f"It has: {', '.join(known) or 'none'}.")
                    raise ValueError(f"Task {self.task_id!r} has no {kind} {name!r} to put in a link. {fix}")
        params = [json.dumps(params_input)] if params_input else []
        return task_instance_url(task_instance, base_url, option=chosen, params=params)

    @staticmethod
    def generate_link_to_ui_from_context(*, context: Context, **link: Any) -> str:
        """Call `generate_link_to_ui` for the task in a notifier's context."""
        task = context.get(_OPERATOR_KEY) or context["task"]
        if not isinstance(task, HITLOperator):
            raise ValueError(f"Task {task.task_id!r} does not ask for input. For a link to its page, use ti.log_url.")
        return task.generate_link_to_ui(task_instance=context["task_instance"], **link)

    def _answered(self, context: Context, event: dict[str, Any] | None = None) -> Any:
        """Resume with the answer, or with None after a timeout. Waiting tasks store this method's name."""
        return self.execute_complete(context, event or self._default_answer())

    def _default_answer(self) -> dict[str, Any]:
        if not self.defaults:
            raise HITLTimeoutError(f"Nobody answered within {self.response_timeout}, and there are no defaults.")
        answer = {"chosen_options": self.defaults, "params_input": self.form.dump()}
        return answer | {"responded_by_user": None, "responded_at": dates.utcnow()}


class ApprovalOperator(HITLOperator, SkipMixin):
    """Asks a user to approve or reject. A rejection skips the downstream tasks."""

    APPROVE, REJECT = "Approve", "Reject"

    def __init__(self, *, ignore_downstream_trigger_rules: bool = False, fail_on_reject: bool = False, **kwargs: Any):
        super().__init__(options=[self.APPROVE, self.REJECT], multiple=False, **kwargs)
        self.ignore_downstream_trigger_rules = ignore_downstream_trigger_rules
        self.fail_on_reject = fail_on_reject

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        if event["chosen_options"] != [self.APPROVE]:
            if self.fail_on_reject:
                raise HITLRejectException("The approval was rejected.")
            self.skip_downstream(everything=self.ignore_downstream_trigger_rules)
        return event


class HITLBranchOperator(HITLOperator, BranchMixIn):
    """Lets a user choose the branches to follow. Options are task ids, or `options_mapping` maps them to those."""

    def __init__(self, *, options_mapping: Mapping[str, str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.options_mapping = options_mapping or {}

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        return self.do_branch(context, [self.options_mapping.get(name, name) for name in event["chosen_options"]])


class HITLEntryOperator(HITLOperator):
    """Asks a user only to fill in `params`."""

    def __init__(self, **kwargs: Any) -> None:
        if "options" not in kwargs:
            kwargs = {"options": ["OK"], "defaults": ["OK"], **kwargs}
        super().__init__(**kwargs)


def request_input(
    *, subject: str, options: Sequence[str], timeout: timedelta | None = None, key: str | None = None, **question: Any
) -> dict[str, Any]:
    """Ask a user a question from inside a task's function, and return the answer.

    The function stops here, and runs again from its start once there is an answer. `key` tells apart questions that
    have the same subject. The other arguments are those of HITLOperator.
    """
    context = get_current_context()
    task = context["task"]
    key = subject if key is None else key
    if not isinstance(task, PythonOperator):
        raise AirflowException("request_input() works only in @task and PythonOperator. Use a HITLOperator.")
    if unknown := question.keys() - {"body", "defaults", "multiple", "params", "notifiers", "assigned_users"}:
        raise TypeError(f"request_input() has no argument {min(unknown)!r}. Remove it.")
    with parse_context.outside_any_dag():
        operator = HITLOperator(
            task_id=task.task_id,
            subject=subject,
            options=options,
            response_timeout=timeout,
            execution_timeout=None,
            **question,
        )
    if key in task.answers:
        return task.answers[key] or operator._default_answer()
    notifier_context = Context(context, **{_OPERATOR_KEY: operator})
    raise operator._ask(notifier_context, "execute_again", answers=dict(task.answers), key=key)
