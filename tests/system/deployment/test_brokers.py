"""Celery on a real RabbitMQ, on Redis with TLS, and behind a real Sentinel."""

import contextlib
import json
import re
from urllib.parse import quote

import kombu
import pytest
import redis

from windward.model.errors import WindwardError
from windward.settings import load_settings
from windward.worker.celery_broker import Broker

from support import brokers, servers
from support.celery_workers import CeleryWorker, celery_settings
from support.instance import WindwardInstance
from support.tcp_proxy import TcpProxy

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("brokers")]

DAGS = """
for name in ("default", "taken"):
    with DAG(name):
        task(lambda: note("ran", os.environ["WORKER"]), task_id="work", queue=name)()
"""


@pytest.fixture(scope="module")
def rabbitmq():
    with brokers.rabbitmq() as server:
        yield server


@contextlib.contextmanager
def serving(root, url, **settings):
    with WindwardInstance(root, **celery_settings(url), **settings) as windward:
        windward.write_dag("dags.py", DAGS)
        windward.start().wait(lambda: windward.dag("taken"))
        yield windward


def run_a_task(windward):
    count = len(windward.runs("default"))
    windward.run("dags", "trigger", "default")
    return windward.wait_for_runs("default", count + 1)[-1].state


def reason(windward, dag_id):
    return str(windward.tasks(dag_id)["work"].reason)


def declare_in_another_way(connection, queue):
    connection.default_channel.queue_declare(queue, durable=True, arguments={"x-max-priority": 3})


@pytest.fixture
def connect(empty_home):
    """Connect as a server or a worker does at its start, with these keys of [celery]."""

    def checked(url, **keys):
        given = {f"WINDWARD__CELERY__{key.upper()}": str(value) for key, value in keys.items()}
        environment = {"WINDWARD_HOME": str(empty_home), "WINDWARD__CELERY__BROKER_URL": url, **given}
        return Broker.checked(load_settings(environ=environment))

    return checked


def test_quorum_queues_carry_tasks_and_a_lost_message_is_sent_again(rabbitmq, tmp_path):
    url = rabbitmq.url("quorum")
    with serving(tmp_path, url) as windward, kombu.Connection(url) as connection:
        # The declaration fails unless the queue that Windward declares is the same.
        with connection.SimpleQueue("windward.default", queue_args={"x-queue-type": "quorum"}) as queue:
            windward.run("dags", "trigger", "default")
            queue.get(timeout=servers.START_TIMEOUT).ack()

        with CeleryWorker(windward, "plain") as worker:
            assert windward.wait_for_runs("default")[0].state == "success"
            assert worker.stop() == 0

        assert windward.notes("ran") == ["plain"]
        assert "The broker" not in windward.output + worker.output


def test_what_rabbitmq_rejects_is_shown_and_holds_up_no_other_queue(rabbitmq, tmp_path):
    url = rabbitmq.url("classic")
    with serving(tmp_path, url) as windward, kombu.Connection(url) as connection:
        declare_in_another_way(connection, "windward.taken")
        windward.run("dags", "trigger", "taken")
        windward.wait(lambda: "PRECONDITION_FAILED" in reason(windward, "taken"))
        with CeleryWorker(windward, "plain"):
            assert run_a_task(windward) == "success"

        server = {"WINDWARD__API__BASE_URL": f"http://127.0.0.1:{windward.port}"}
        assert "PRECONDITION_FAILED" in windward.error_of("celery", "worker", "--queues", "taken", **server)
        writer = {"WINDWARD__CELERY__BROKER_URL": rabbitmq.url("classic", "writer")}
        assert "ACCESS_REFUSED" in windward.error_of("celery", "worker", **server, **writer)

        connection.default_channel.queue_delete("windward.taken")
        with TcpProxy(rabbitmq.port) as link:
            by_link = {"WINDWARD__CELERY__BROKER_URL": url.replace(f":{rabbitmq.port}/", f":{link.port}/")}
            with CeleryWorker(windward, "late", "--queues", "taken", **by_link) as worker:
                assert windward.wait_for_runs("taken")[0].state == "success"
                with link.cut():
                    worker.wait_for_output("cannot be used")
                    connection.default_channel.queue_delete("windward.taken")
                    declare_in_another_way(connection, "windward.taken")
                worker.wait_for_output("cannot be used: .*PRECONDITION_FAILED")


def test_amqps_verifies_the_certificate_and_the_host_name(rabbitmq, connect):
    with pytest.raises(WindwardError, match=r"CERTIFICATE_VERIFY_FAILED.*ssl_cacert"):
        connect(rabbitmq.tls_url())
    with pytest.raises(WindwardError, match=r"mismatch.*'localhost'.*host name"):
        connect(rabbitmq.tls_url("localhost"), ssl_cacert=rabbitmq.authority)
    with pytest.raises(WindwardError, match="mismatch"):
        connect(rabbitmq.tls_url("localhost").replace("amqps", "amqp"), ssl_cacert=rabbitmq.authority, ssl_active=True)


def test_a_failover_list_gets_to_its_last_broker_over_tls_and_shows_no_password(rabbitmq, tmp_path):
    down = [f"amqps://windward:{word}-hunter2@localhost:{servers.free_port()}/classic" for word in ("one", "two")]
    url = ";".join([*down, rabbitmq.tls_url()])
    settings = {"WINDWARD__CELERY__SSL_CACERT": rabbitmq.authority}
    with serving(tmp_path, url, **settings) as windward, CeleryWorker(windward, "plain") as worker:
        assert run_a_task(windward) == "success"
        shown = windward.output + worker.output + windward.run("config", "list").stdout

    assert re.search(r"Broker +(amqps://windward:\*\*\*@[^;]+;?){3}", worker.output)
    assert "hunter2" not in shown
    assert quote(servers.PASSWORD, safe="") not in shown


def test_rediss_verifies_the_certificate_and_the_host_name(connect):
    with brokers.redis_with_tls() as (port, folder):
        url, authority = f"rediss://127.0.0.1:{port}/0", folder / "server.pem"
        with pytest.raises(WindwardError, match=r"CERTIFICATE_VERIFY_FAILED.*ssl_cacert"):
            connect(url)
        with pytest.raises(WindwardError, match=r"mismatch.*host name"):
            connect(f"rediss://localhost:{port}/0", ssl_cacert=authority)
        with pytest.raises(WindwardError, match="mismatch"):
            connect(f"rediss://localhost:{port}/0?ssl_ca_certs={authority}")

        connect(url, ssl_cacert=authority)
        connect(f"{url}?ssl_ca_certs={authority}")
        connect(f"{url}?ssl_cert_reqs=none")
        connect(url.replace("rediss", "redis"), ssl_cacert=authority, ssl_active=True)


def test_tasks_run_through_a_redis_that_asks_for_a_client_certificate(tmp_path):
    with brokers.redis_with_tls(needs_client_certificate=True) as (port, folder):
        files = {"CACERT": "server.pem", "CERT": "server.pem", "KEY": "server.key"}
        settings = {f"WINDWARD__CELERY__SSL_{key}": str(folder / name) for key, name in files.items()}
        with serving(tmp_path, f"rediss://127.0.0.1:{port}/0", **settings) as windward, CeleryWorker(windward, "plain"):
            assert run_a_task(windward) == "success"


def test_sentinel_and_its_redis_are_verified_over_tls(connect, monkeypatch):
    options = {"MASTER_NAME": brokers.MASTER_NAME, "SENTINEL_KWARGS": '{"ssl": true}'}
    for key, text in options.items():
        monkeypatch.setenv(f"WINDWARD__CELERY_BROKER_TRANSPORT_OPTIONS__{key}", text)
    with brokers.redis_with_tls() as (master_port, folder), brokers.sentinel_with_tls(master_port, folder) as port:
        with pytest.raises(WindwardError, match="CERTIFICATE_VERIFY_FAILED"):
            connect(f"sentinel://127.0.0.1:{port}/0", ssl_active=True)

        broker = connect(f"sentinel://127.0.0.1:{port}/0", ssl_active=True, ssl_cacert=folder / "server.pem")
        broker.publish("launch", "token", "default")
        with redis.Redis(servers.HOST, master_port, ssl=True, ssl_ca_certs=folder / "server.pem") as master:
            assert master.llen("windward.default") == 1


def test_tasks_run_through_sentinel_before_and_after_its_master_dies(tmp_path):
    with brokers.sentinel() as sentinel:
        ports = (servers.free_port(), sentinel.port)
        url = ";".join(f"sentinel://:{sentinel.redis_password}@127.0.0.1:{port}/0" for port in ports)
        options = {"MASTER_NAME": brokers.MASTER_NAME, "SENTINEL_KWARGS": json.dumps({"password": sentinel.password})}
        settings = {f"WINDWARD__CELERY_BROKER_TRANSPORT_OPTIONS__{key}": text for key, text in options.items()}
        with serving(tmp_path, url, **settings) as windward, CeleryWorker(windward, "plain") as worker:
            assert run_a_task(windward) == "success"
            sentinel.master.close()
            assert run_a_task(windward) == "success"

    assert windward.notes("ran") == ["plain", "plain"]
    assert not re.search(f"{sentinel.password}|{sentinel.redis_password}|Traceback", windward.output + worker.output)
