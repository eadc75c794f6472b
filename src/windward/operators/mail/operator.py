from collections.abc import Collection, Mapping, Sequence
from typing import Any

from windward.operators.mail import sending
from windward.operators.mail.hook import SmtpHook, read_template
from windward.operators.mail.messages import Addresses, Files
from windward.operators.mail.servers import default_conn_id
from windward.sdk.context import Context
from windward.sdk.operator import BaseOperator
from windward.sdk.templates import Templated

#: What an operator and a notifier say about an email, under the names that `send_email_smtp` takes.
FIELDS = (
    "to",
    "subject",
    "html_content",
    "from_email",
    "files",
    "cc",
    "bcc",
    "mime_subtype",
    "mime_charset",
    "custom_headers",
)


class EmailOperator(BaseOperator):
    """Sends an email. `html_content` may be the name of an .html template."""

    template_fields: Collection[str] = (*FIELDS, "conn_id")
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
        self.files = Templated().render_template(files, context, jinja_env or self.get_template_env())

    def execute(self, context: Context) -> None:
        email = {name: value for name in FIELDS if (value := getattr(self, name)) is not None}
        if sending.other_backend():
            sending.send_email(conn_id=self.conn_id, **email)
            return
        hook = SmtpHook(self.conn_id or default_conn_id())
        for name in ("subject", "html_content"):
            if name not in email and (path := getattr(hook, f"{name}_template")):
                email[name] = self.get_template_env().from_string(read_template(path)).render(context)
        hook.send_email_smtp(**email)
