from collections.abc import Collection, Mapping
from typing import Any

from windward.operators.mail import alerts
from windward.operators.mail.hook import SmtpHook, read_template
from windward.operators.mail.messages import Addresses, Files
from windward.operators.mail.operator import FIELDS
from windward.operators.mail.servers import default_conn_id
from windward.sdk.context import Context
from windward.sdk.notifiers import BaseNotifier


class SmtpNotifier(BaseNotifier):
    """A callback that sends an email. With no subject or content, it describes the task or the run."""

    template_fields: Collection[str] = (*FIELDS, "smtp_conn_id")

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
        """`template` is the path of a file to use as `html_content`."""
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
        hook, email = self.hook, {name: getattr(self, name) for name in FIELDS}
        for name, standard in zip(("subject", "html_content"), alerts.describe(context), strict=True):
            if email[name] is None:
                path = getattr(hook, f"{name}_template")
                email[name] = alerts.rendered(path, context, as_html=name != "subject") if path else standard
        hook.send_email_smtp(**email)
