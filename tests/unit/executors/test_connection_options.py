import pytest

from windward.model.connections import ConnectionSpec
from windward.model.errors import WindwardError
from windward.secrets.masking import mask_url_passwords, secrets_of_connection
from windward.settings import ignored_airflow_settings, load_settings, runner_environment, worker_environment
from windward.worker.celery_broker import connection_options

OPTIONS = "CELERY_BROKER_TRANSPORT_OPTIONS"


@pytest.fixture
def options_for(empty_home, monkeypatch):
    def options(url, **more):
        for name, text in {"CELERY__BROKER_URL": url, **more}.items():
            monkeypatch.setenv(f"WINDWARD__{name}", text)
        return connection_options(load_settings())

    return options


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://broker:6379/0", "redis://broker:6379/0"),
        ("amqp://a:one@h:1/v;amqp://b:two@i/v; amqp://c:t@h:r@j", "amqp://a:***@h:1/v;amqp://b:***@i/v;amqp://c:***@j"),
        ("redis://:비밀 번호@h/0;redis://:%2F@i/0", "redis://:***@h/0;redis://:***@i/0"),
        ("sqs://key:a/b+c@", "sqs://key:***@"),
    ],
)
def test_every_password_of_a_broker_url_is_masked(options_for, url, shown):
    assert options_for(url).shown_url == shown


def test_a_list_of_urls_in_a_connection_is_masked_whole_too():
    hosts = "amqp://a:first-one@h/v;amqp://b:second%2Fone@i/v"

    assert mask_url_passwords(hosts) == "amqp://a:***@h/v;amqp://b:***@i/v"
    assert {"first-one", "second/one"} <= set(secrets_of_connection(ConnectionSpec(conn_id="mq", host=hosts)))


def test_an_error_shows_no_password_in_either_spelling(options_for):
    options = options_for(
        "redis://:redis@h/0;redis://:p%40ss@i/0", **{f"{OPTIONS}__SENTINEL_KWARGS": '{"password": "x1"}'}
    )

    assert options.mask("redis://:redis@h p%40ss p@ss 'x1'") == "redis://:***@h *** *** '***'"


@pytest.mark.parametrize("password", ["hunter2/x", "2222/hunter2", "hunter2#x", "hunter2?x", "x;hunter2", "2;hunter2"])
def test_a_password_that_breaks_the_url_is_rejected_and_not_shown(options_for, password):
    with pytest.raises(WindwardError, match="percent-encode") as raised:
        options_for(f"redis://:{password}@broker:6379/0")

    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "more", "message"),
    [
        ("sentinel://h:1", {}, r"needs \[celery_broker_transport_options\] master_name"),
        ("redis://h", {f"{OPTIONS}__SENTINEL_KWARGS": "{'password': 'x'}"}, "must be a JSON object"),
        ("rediss://h", {"CELERY__SSL_CACERT": "absent.pem"}, r"ssl_cacert is absent.pem, which cannot be read"),
        ("amqps://h", {"CELERY__SSL_CERT": "/dev/null"}, "not a PEM file"),
        ("rediss://h?ssl_cert_reqs=maybe", {}, "ssl_cert_reqs"),
        ("redis://h/0?password=one", {}, "malformed"),
        ("sqs://", {"CELERY__SSL_ACTIVE": "True"}, "only for RabbitMQ and Redis"),
    ],
)
def test_a_wrong_setting_is_named(options_for, url, more, message):
    with pytest.raises(WindwardError, match=message):
        options_for(url, **more)


def test_transport_options_are_typed_and_come_from_the_file_and_our_own_variables(options_for, empty_home, monkeypatch):
    empty_home.mkdir()
    text = f"[{OPTIONS.lower()}]\r\nmaster_name = 본점\r\nvisibility_timeout = 600\r\nretry_on_timeout = True\r\n"
    (empty_home / "windward.cfg").write_bytes(text.encode("utf-8-sig"))
    theirs = {f"AIRFLOW__{OPTIONS}__MASTER_NAME": "airflow", "AIRFLOW__CELERY__SSL_ACTIVE": "True"}
    for name, value in theirs.items():
        monkeypatch.setenv(name, value)

    options = options_for("sentinel://h:1", **{f"{OPTIONS}__SENTINEL_KWARGS": '{"password": "hunter2", "ssl": true}'})

    expected = {"master_name": "본점", "visibility_timeout": 600, "retry_on_timeout": True}
    assert expected.items() <= options.transport.items()
    assert {"password": "hunter2", "ssl_check_hostname": True}.items() <= options.transport["sentinel_kwargs"].items()
    assert (options.tls, ignored_airflow_settings()) == ({}, sorted(theirs))
    assert "hunter2" not in repr([runner_environment(load_settings()), worker_environment(load_settings())])
