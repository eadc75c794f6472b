"""Tasks that wait for a person. `windward tasks respond` gives the answer."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import Any

from windward.model.errors import suggestion
from windward.model.states import TaskState
from windward.model.waits import InputWait
from windward.operators.standard.python import PythonOperator
from windward.sdk import dates, parse_context
from windward.sdk.arguments import iterable_to_list
from windward.sdk.definitions.branching import BranchMixIn, SkipMixin
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.definitions.params import ParamsDict
from windward.sdk.exceptions import AirflowException, InvalidArgumentError
from windward.sdk.execution.context import Context, get_current_context
from windward.sdk.execution.instances import TaskInstance, task_instance_url
from windward.sdk.triggers import TaskSuspended

#: Where the notifiers of `request_input` find its question in their context.
_QUESTION = "_question"


class HITLTriggerEventError(Exception):
    pass


class HITLTimeoutError(HITLTriggerEventError):
    pass


class HITLRejectException(AirflowException):
    pass


class HITLOperator(BaseOperator):
    """Asks for one of `options`, and for values of its `params`. At a timeout it takes `defaults`, if it has any."""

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
        #: What the person fills in, which is not to be checked against the run's conf.
        self.form = ParamsDict(params)
        self.notifiers = iterable_to_list(notifiers)
        self.assigned_users = (
            [assigned_users] if isinstance(assigned_users, Mapping) else iterable_to_list(assigned_users)
        )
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
        for notifier in self.notifiers:
            notifier(context)
        asking = InputWait(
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
        return TaskSuspended(asking, TaskState.AWAITING_INPUT, timeout_at, method=method, kwargs=kwargs)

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
        """The page on which the question is answered, and what to offer there as the answer."""
        for kind, given, known in (
            ("option", iterable_to_list(options), self.options),
            ("param", params_input or (), self.form),
        ):
            for name in (each for each in given if each not in known):
                fix = suggestion(str(name), known, f"It has: {', '.join(known) or 'none'}.")
                raise ValueError(f"Task {self.task_id!r} has no {kind} {name!r} to put in a link. {fix}")
        params = [json.dumps(params_input)] if params_input else []
        return task_instance_url(task_instance, base_url, option=iterable_to_list(options), params=params)

    @staticmethod
    def generate_link_to_ui_from_context(*, context: Context, **link: Any) -> str:
        if not isinstance(task := context.get(_QUESTION) or context["task"], HITLOperator):
            raise ValueError(f"Task {task.task_id!r} asks nobody anything. For a link to its page, use ti.log_url.")
        return task.generate_link_to_ui(task_instance=context["task_instance"], **link)

    def _answered(self, context: Context, event: dict[str, Any] | None = None) -> Any:
        return self.execute_complete(context, event or self._by_default())

    def _by_default(self) -> dict[str, Any]:
        if not self.defaults:
            raise HITLTimeoutError(f"Nobody answered within {self.response_timeout}, and there are no defaults.")
        answer = {"chosen_options": self.defaults, "params_input": self.form.dump()}
        return answer | {"responded_by_user": None, "responded_at": dates.utcnow()}


class ApprovalOperator(HITLOperator, SkipMixin):
    """A rejection skips what follows."""

    APPROVE, REJECT = "Approve", "Reject"

    def __init__(self, *, ignore_downstream_trigger_rules: bool = False, fail_on_reject: bool = False, **kwargs: Any):
        super().__init__(options=[self.APPROVE, self.REJECT], multiple=False, **kwargs)
        self.ignore_downstream_trigger_rules = ignore_downstream_trigger_rules
        self.fail_on_reject = fail_on_reject

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        if event["chosen_options"] != [self.APPROVE]:
            if self.fail_on_reject:
                raise HITLRejectException("It was rejected.")
            self.skip_downstream(everything=self.ignore_downstream_trigger_rules)
        return event


class HITLBranchOperator(HITLOperator, BranchMixIn):
    """The options are task ids, or `options_mapping` turns them into those."""

    def __init__(self, *, options_mapping: Mapping[str, str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.options_mapping = options_mapping or {}

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        return self.do_branch(context, [self.options_mapping.get(each, each) for each in event["chosen_options"]])


class HITLEntryOperator(HITLOperator):
    """Asks only for values."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs if "options" in kwargs else {"options": ["OK"], "defaults": ["OK"], **kwargs})


def request_input(
    *, subject: str, options: Sequence[str], timeout: timedelta | None = None, key: str | None = None, **question: Any
) -> dict[str, Any]:
    """Ask from inside a task's function, which ends here, and once there is an answer runs again from its top.

    `key` tells its questions apart, where their subjects do not. The other arguments are HITLOperator's.
    """
    context = get_current_context()
    task, key = context["task"], subject if key is None else key
    if not isinstance(task, PythonOperator):
        raise AirflowException("request_input() works only in @task and PythonOperator. Use a HITLOperator.")
    for name in sorted(question.keys() - {"body", "defaults", "multiple", "params", "notifiers", "assigned_users"}):
        raise TypeError(f"request_input() has no argument {name!r}. Remove it.")
    with parse_context.outside_any_dag():
        asker = HITLOperator(
            task_id=task.task_id,
            subject=subject,
            options=options,
            response_timeout=timeout,
            execution_timeout=None,
            **question,
        )
    if key in task.answers:
        return task.answers[key] or asker._by_default()
    raise asker._ask(Context(context, **{_QUESTION: asker}), "execute_again", answers=dict(task.answers), key=key)
