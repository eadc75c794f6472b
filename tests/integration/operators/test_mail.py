import json
from datetime import datetime

import pytest
from airflow.operators.email import EmailOperator
from airflow.providers.smtp.hooks.smtp import SmtpHook
from airflow.providers.smtp.notifications.smtp import send_smtp_notification
from airflow.utils.email import send_email

from windward import DAG, AirflowException, task
from windward.operators.smtp.operators import send_sla_alert
from windward.sdk.logs import mask_secret

from support import servers

DATE = datetime(2024, 3, 1)

ADA = "ada@example.test"


@pytest.fixture
def configure(airflow2, monkeypatch):
    def configure(section="smtp", **settings):
        for key, value in settings.items():
            monkeypatch.setenv(f"AIRFLOW__{section}__{key}".upper(), str(value))

    return configure


@pytest.fixture
def connect(airflow2, monkeypatch):
    def connect(conn_id="smtp_default", **fields):
        monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps({"conn_type": "smtp", **fields}))

    return connect


@pytest.fixture
def mailbox(configure):
    with servers.smtp() as mailbox:
        configure(smtp_host=mailbox.host, smtp_port=mailbox.port, smtp_starttls=False, smtp_mail_from="w@example.test")
        yield mailbox


def html_of(message):
    return message.get_body().get_content()


def test_an_email_reaches_everyone_with_its_files_and_hides_the_blind_copies(mailbox, tmp_path):
    (file := tmp_path / "보고서.csv").write_bytes(b"\xff,1")
    send_email(
        f'"Lovelace, Ada" <{ADA}>; Zoë <z@bücher.test>',
        "Grüße " * 40,
        "<p>안녕</p>",
        [file],
        cc="c@x.test",
        bcc=["b@x.test"],
    )
    (message,), (envelope,) = mailbox.messages, mailbox.envelopes

    assert (envelope.mail_from, envelope.rcpt_tos) == (
        "w@example.test",
        [ADA, "z@xn--bcher-kva.test", "c@x.test", "b@x.test"],
    )
    assert [each.display_name for each in message["To"].addresses] == ["Lovelace, Ada", "Zoë"]
    assert (message["Subject"], html_of(message)) == (("Grüße " * 40).strip(), "<p>안녕</p>")
    assert [(part.get_filename(), part.get_content()) for part in message.iter_attachments()] == [
        (file.name, b"\xff,1")
    ]
    assert b"b@x.test" not in envelope.content


def test_text_in_a_header_stays_text(mailbox):
    send_email(
        ADA, "Hi\r\nBcc: e@x.test", "", custom_headers={"X-Note": "=?utf-8?q?a=0Ab?=", "Reply-To": "Zoë <z@x.test>"}
    )
    (message,) = mailbox.messages

    assert (message["Subject"], message["Bcc"], message["X-Note"]) == ("Hi Bcc: e@x.test", None, "=?utf-8?q?a=0Ab?=")
    assert message["Reply-To"].addresses[0].addr_spec == "z@x.test"
    with pytest.raises(ValueError, match="is not an email address"):
        send_email(f"{ADA}\nBcc: e@x.test", "Hi", "")


def test_with_no_server_set_it_says_what_to_set(airflow2):
    send_email(ADA, "Hi", "", dryrun=True)

    with pytest.raises(AirflowException, match=r"\[smtp\] smtp_host .* 'smtp_default'"):
        send_email(ADA, "Hi", "")
    with pytest.raises(AirflowException, match="There is no connection 'mail'"):
        send_email(ADA, "Hi", "", conn_id="mail")


def test_a_refused_recipient_is_reported_and_the_others_get_it(mailbox, caplog):
    send_email([ADA, "unknown@x.test"], "Hi", "")

    assert mailbox.envelopes[0].rcpt_tos == [ADA]
    assert "refused unknown@x.test: 550" in caplog.text


def test_by_default_nothing_is_sent_in_the_clear(mailbox, monkeypatch):
    monkeypatch.delenv("AIRFLOW__SMTP__SMTP_STARTTLS")

    with pytest.raises(AirflowException, match="smtp_starttls to False"):
        send_email(ADA, "Hi", "")
    assert mailbox.envelopes == []


@pytest.mark.filterwarnings("ignore:Session.login_data")
def test_the_settings_take_the_connections_login_to_a_trusted_server_only(configure, connect, tmp_path, monkeypatch):
    context, trusted = servers.certificate(tmp_path)
    with servers.smtp(starttls=context, login=ADA) as mailbox:
        configure(smtp_host=mailbox.host, smtp_port=mailbox.port)
        connect(login=ADA, password=servers.PASSWORD)
        with pytest.raises(AirflowException, match="SSL_CERT_FILE"):
            send_email(ADA, "first", "")
        monkeypatch.setenv("SSL_CERT_FILE", trusted)
        send_email(ADA, "second", "")
        connect(login=ADA, password="wrong")
        with pytest.raises(AirflowException, match="535"):
            send_email(ADA, "third", "")

    assert [(each["From"], each["Subject"]) for each in mailbox.messages] == [(ADA, "second")]


def test_a_connection_uses_tls_from_the_start_and_may_waive_the_certificate(connect, tmp_path):
    with servers.smtp(tls=servers.certificate(tmp_path)[0]) as mailbox:
        connect(host=mailbox.host, port=mailbox.port)
        works, problem = SmtpHook().test_connection()
        connect(host=mailbox.host, port=mailbox.port, extra={"ssl_context": "none", "from_email": "me@x.test"})
        with SmtpHook() as hook:
            hook.send_email_smtp(to=ADA, subject="one", html_content="")
            hook.send_email_smtp(to=ADA, subject="two", html_content="")

    assert (works, "CERTIFICATE_VERIFY_FAILED" in problem) == (False, True)
    assert [each.mail_from for each in mailbox.envelopes] == ["me@x.test"] * 2


def test_the_operator_renders_its_page_but_attaches_files_as_they_are(mailbox, tmp_path):
    (tmp_path / "page.html").write_text("<p>{{ ds }}</p>")
    (tmp_path / "2024-03-01.html").write_text("{{ raw }}")
    with DAG("d", schedule=None) as dag:
        files = [f"{tmp_path}/{{{{ ds }}}}.html"]
        EmailOperator(task_id="a", to=ADA, subject="For {{ ds }}", html_content="page.html", files=files)

    assert dag.test(DATE).state == "success"
    (message,) = mailbox.messages
    assert (message["Subject"], html_of(message)) == ("For 2024-03-01", "<p>2024-03-01</p>")
    assert next(message.iter_attachments()).get_content() == b"{{ raw }}"


def test_another_backend_gets_the_email_instead(configure, tmp_path, monkeypatch):
    (tmp_path / "own_mailer.py").write_text(
        "sent = []\ndef send(to, subject, html, **more): sent.append((to, subject))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    configure("email", email_backend="own_mailer.send")

    EmailOperator(task_id="a", to=[ADA, "b@x.test"], subject="Hi", html_content="").execute({})

    assert __import__("own_mailer").sent == [(f"{ADA}, b@x.test", "Hi")]


def test_one_notifier_describes_each_task_that_it_is_called_for(mailbox):
    notifiers = [send_smtp_notification(to=ADA), send_smtp_notification(to=ADA, subject="{{ ti.task_id }}!")]
    with DAG("d", schedule=None, default_args={"on_success_callback": notifiers}) as dag:
        task(lambda: None, task_id="a")() >> task(lambda: None, task_id="b")()
    dag.test(DATE)

    assert [each["Subject"] for each in mailbox.messages] == [
        "[Windward] d.a: success",
        "a!",
        "[Windward] d.b: success",
        "b!",
    ]


def fail_with_a_secret(**options):
    def leak():
        mask_secret("swordfish")
        raise ValueError("<b>bad</b> key swordfish")

    with DAG("d", schedule=None) as dag:
        task(leak, task_id="a", **options)()
    dag.test(DATE)


def test_an_alert_shows_the_error_as_text_with_secrets_masked(mailbox):
    fail_with_a_secret(email=[ADA], retries=1)

    retry, failure = mailbox.messages
    assert (failure["Subject"], retry["Subject"]) == (
        "[Windward] d.a failed",
        "[Windward] d.a failed and will be retried",
    )
    assert "ValueError: &lt;b&gt;bad&lt;/b&gt; key ***" in html_of(failure)
    assert "/dags/d/grid" in html_of(failure)


def test_an_alert_can_be_turned_off_or_given_templates(mailbox, configure, tmp_path):
    (tmp_path / "subject").write_text("{{ ti.task_id }} <{{ try_number }}>\n")
    (tmp_path / "page").write_text("<i>{{ exception_html }}</i>")
    configure("email", subject_template=tmp_path / "subject", html_content_template=tmp_path / "page")

    fail_with_a_secret(email=ADA, email_on_retry=False, retries=1)

    assert [(each["Subject"], html_of(each)) for each in mailbox.messages] == [
        ("a <2>", "<i>ValueError: &lt;b&gt;bad&lt;/b&gt; key ***</i>")
    ]


def test_an_sla_alert_lists_the_late_tasks(mailbox):
    send_sla_alert(DAG("d", schedule=None), [ADA], "a on <run>")

    assert "<pre>a on &lt;run&gt;</pre>" in html_of(mailbox.messages[0])
