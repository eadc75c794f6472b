"""The emails that go to a task's `email`."""

from collections.abc import Mapping
from typing import Any

from markupsafe import Markup, escape

from windward.operators.mail.hook import read_template
from windward.operators.mail.messages import Addresses
from windward.operators.mail.sending import send_email
from windward.sdk import templates
from windward.sdk.configuration import conf
from windward.sdk.context import Context
from windward.sdk.dag import DAG
from windward.sdk.logs import redact

_HAPPENED = {"failure": "failed", "retry": "failed and will be retried"}


def send_alert(context: Context, event: str) -> None:
    """Tell the task's `email` of a failure or a retry, unless it has none or has turned this event off."""
    task, ti, error = context["task"], context["ti"], context.get("exception")
    if not (task.email and getattr(task, f"email_on_{event}", False)):
        return
    cause = redact(f"{type(error).__name__}: {error}" if isinstance(error, BaseException) else str(error or ""))
    subject, html = describe(context, _HAPPENED[event], cause)
    names = {
        **context,
        "exception": cause,
        "exception_html": Markup("<br>").join(cause.splitlines()),
        "try_number": ti.try_number,
        "max_tries": ti.max_tries,
    }
    if path := conf.get("email", "subject_template", None):
        subject = redact(rendered(path, names, as_html=False))
    if path := conf.get("email", "html_content_template", None):
        html = redact(rendered(path, names, as_html=True))
    send_email(task.email, subject, html)


def send_sla_alert(dag: DAG, addresses: Addresses, task_list: str) -> None:
    html = Markup("<p>These tasks of {} have missed their SLA:</p>\n<pre>{}</pre>").format(dag.dag_id, task_list)
    send_email(addresses, f"[Windward] {dag.dag_id} missed an SLA", str(html))


def describe(context: Mapping[str, Any], happened: str = "", cause: str = "") -> tuple[str, str]:
    """A subject and a page about whatever the context has: a task, a run, or only a DAG."""
    ti, run, dag = context.get("ti"), context.get("dag_run"), context.get("dag")
    # A DAG's callback also gets one of its tasks, but only it gets a reason.
    ti = None if "reason" in context else ti
    name = f"{ti.dag_id}.{ti.task_id}" if ti else getattr(run or dag, "dag_id", "A DAG")
    name += f"[{ti.map_index}]" if ti and ti.map_index >= 0 else ""
    state = getattr(ti or run, "state", None)
    headline = f"{name} {happened}" if happened else f"{name}: {state}" if state else name
    facts = {
        "Run": run and run.run_id,
        "Attempt": ti and f"{ti.try_number} of {max(ti.max_tries + 1, ti.try_number)}",
        "Host": ti and ti.hostname,
        "Reason": context.get("reason"),
        "Late": context.get("task_list"),
    }
    html = [f"<p>{escape(headline)}</p>", f"<pre>{escape(cause)}</pre>" * bool(cause)]
    html += [f"<div>{label}: {escape(value)}</div>" for label, value in facts.items() if value]
    html += [f'<p><a href="{escape(ti.log_url)}">Open the log</a></p>'] if ti else []
    return f"[Windward] {headline}", "\n".join(filter(None, html))


def rendered(path: str, names: Mapping[str, Any], *, as_html: bool) -> str:
    environment = templates.environment(names.get("dag")).overlay(autoescape=as_html)
    return environment.from_string(read_template(path)).render(names)
