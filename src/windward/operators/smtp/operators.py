"""EmailOperator, SmtpNotifier, and the alerts that go to a task's `email`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from markupsafe import Markup, escape

from windward.operators.smtp import hooks
from windward.operators.smtp.hooks import Addresses, Files, SmtpHook, default_conn_id, read_template, send_email
from windward.sdk.configuration import conf
from windward.sdk.definitions.callbacks import BaseNotifier
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.execution import templates
from windward.sdk.execution.context import Context
from windward.sdk.logs import redact

#: The attributes of the operator and the notifier that are passed to `send_email_smtp`.
_EMAIL_FIELDS = (
    *("to", "subject", "html_content", "from_email", "files", "cc", "bcc"),
    *("mime_subtype", "mime_charset", "custom_headers"),
)
_EVENT_TEXT = {"failure": "failed", "retry": "failed and will be retried"}


class EmailOperator(BaseOperator):
    """Sends an email. `html_content` may be the name of an .html template."""

    template_fields: Collection[str] = (*_EMAIL_FIELDS, "conn_id")
    template_ext: Sequence[str] = (".html",)
    template_fields_renderers: Mapping[str, str] = {"html_content": "html"}
    ui_color = "#e6faf9"

    def __init__(
        self,
        *,
        to: Addresses,
        subject: str | None = None,
        html_content: str | None = None,
        from_email: str | None = None,
        files: Files = None,
        cc: Addresses = None,
        bcc: Addresses = None,
        mime_subtype: str = "mixed",
        mime_charset: str = "utf-8",
        conn_id: str | None = None,
        custom_headers: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.to = to
        self.subject = subject
        self.html_content = html_content
        self.from_email = from_email
        self.files = files or []
        self.cc = cc
        self.bcc = bcc
        self.mime_subtype = mime_subtype
        self.mime_charset = mime_charset
        self.conn_id = conn_id
        self.custom_headers = custom_headers

    def render_template_fields(self, context: Context, jinja_env: Any = None) -> None:
        # A file to attach may well be an .html one, and is not a template.
        files, self.files = self.files, []
        super().render_template_fields(context, jinja_env)
        self.files = templates.Templated().render_template(files, context, jinja_env or self.get_template_env())

    def execute(self, context: Context) -> None:
        email = {name: getattr(self, name) for name in _EMAIL_FIELDS if getattr(self, name) is not None}
        if hooks.custom_backend():
            send_email(conn_id=self.conn_id, **email)
            return
        hook = SmtpHook(self.conn_id or default_conn_id())
        for name in ("subject", "html_content"):
            if name not in email and (path := getattr(hook, f"{name}_template")):
                email[name] = self.get_template_env().from_string(read_template(path)).render(context)
        hook.send_email_smtp(**email)


class SmtpNotifier(BaseNotifier):
    """A callback that sends an email. Without a subject or content, it describes the task or the run.

    `template` is the path of a file to use as `html_content`.
    """

    template_fields: Collection[str] = (*_EMAIL_FIELDS, "smtp_conn_id")

    def __init__(
        self,
        to: Addresses,
        from_email: str | None = None,
        subject: str | None = None,
        html_content: str | None = None,
        files: Files = None,
        cc: Addresses = None,
        bcc: Addresses = None,
        mime_subtype: str = "mixed",
        mime_charset: str = "utf-8",
        custom_headers: Mapping[str, Any] | None = None,
        smtp_conn_id: str | None = None,
        auth_type: str = "basic",
        *,
        template: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.to = to
        self.from_email = from_email
        self.subject = subject
        self.html_content = read_template(template) if template else html_content
        self.files = files
        self.cc = cc
        self.bcc = bcc
        self.mime_subtype = mime_subtype
        self.mime_charset = mime_charset
        self.custom_headers = custom_headers
        self.smtp_conn_id = smtp_conn_id
        self.auth_type = auth_type

    @property
    def hook(self) -> SmtpHook:
        return SmtpHook(self.smtp_conn_id or default_conn_id(), self.auth_type)

    def notify(self, context: Context) -> None:
        hook, email = self.hook, {name: getattr(self, name) for name in _EMAIL_FIELDS}
        for name, default in zip(("subject", "html_content"), _default_email(context), strict=True):
            if email[name] is None:
                path = getattr(hook, f"{name}_template")
                email[name] = _render_file(path, context, as_html=name != "subject") if path else default
        hook.send_email_smtp(**email)


def send_alert(context: Context, event: str) -> None:
    """Email a task's `email` addresses about a failure or a retry, unless the task has turned that event off."""
    task, ti, error = context["task"], context["ti"], context.get("exception")
    if not (task.email and getattr(task, f"email_on_{event}", False)):
        return
    cause = redact(f"{type(error).__name__}: {error}" if isinstance(error, BaseException) else str(error or ""))
    subject, html = _default_email(context, _EVENT_TEXT[event], cause)
    names = {
        **context,
        "exception": cause,
        "exception_html": Markup("<br>").join(cause.splitlines()),
        "try_number": ti.try_number,
        "max_tries": ti.max_tries,
    }
    if path := conf.get("email", "subject_template", None):
        subject = redact(_render_file(path, names, as_html=False))
    if path := conf.get("email", "html_content_template", None):
        html = redact(_render_file(path, names, as_html=True))
    send_email(task.email, subject, html)


def send_sla_alert(dag: DAG, addresses: Addresses, task_list: str) -> None:
    """Email the list of a DAG's tasks that have missed their SLA."""
    html = Markup("<p>These tasks of {} have missed their SLA:</p>\n<pre>{}</pre>").format(dag.dag_id, task_list)
    send_email(addresses, f"[Windward] {dag.dag_id} missed an SLA", str(html))


def _default_email(context: Mapping[str, Any], happened: str = "", cause: str = "") -> tuple[str, str]:
    """Return the default subject and HTML for the task, run or DAG in a callback's context."""
    ti, run, dag = context.get("ti"), context.get("dag_run"), context.get("dag")
    if "reason" in context:  # This is a DAG's callback, whose context also has one of the run's tasks.
        ti = None
    name = f"{ti.dag_id}.{ti.task_id}" if ti else getattr(run or dag, "dag_id", "A DAG")
    if ti and ti.map_index >= 0:
        name += f"[{ti.map_index}]"
    state = getattr(ti or run, "state", None)
    headline = f"{name}: {state}" if state else name
    if happened:
        headline = f"{name} {happened}"
    facts = {
        "Run": run and run.run_id,
        "Attempt": ti and f"{ti.try_number} of {max(ti.max_tries + 1, ti.try_number)}",
        "Host": ti and ti.hostname,
        "Reason": context.get("reason"),
        "Late": context.get("task_list"),
    }
    html = [f"<p>{escape(headline)}</p>"]
    if cause:
        html.append(f"<pre>{escape(cause)}</pre>")
    html += [f"<div>{label}: {escape(value)}</div>" for label, value in facts.items() if value]
    if ti:
        html.append(f'<p><a href="{escape(ti.log_url)}">Open the log</a></p>')
    return f"[Windward] {headline}", "\n".join(html)


def _render_file(path: str, names: Mapping[str, Any], *, as_html: bool) -> str:
    environment = templates.create_environment(names.get("dag")).overlay(autoescape=as_html)
    return environment.from_string(read_template(path)).render(names)
