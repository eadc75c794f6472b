"""Real brokers for tests: RabbitMQ, and Redis with TLS or behind Sentinel. All listen on the loopback address only."""

import contextlib
import json
import os
import signal
import socket
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import kombu

from support.servers import HOST, PASSWORD, certificate, find_program, free_port, run_server, server_folder

#: Where .ci/run installs it.
RABBITMQ = "/opt/windward-rabbitmq"
MASTER_NAME = "windward"


def _is_listening(port):
    """Return a function that raises unless something listens on the port."""
    return lambda: socket.create_connection((HOST, port)).close()


@dataclass(frozen=True)
class RabbitMQ:
    """A running RabbitMQ, with the virtual hosts `classic` and `quorum`, named for their default queue type.

    The user `windward` may do anything. The user `writer` may declare queues and publish, but not consume.
    """

    port: int
    tls_port: int
    #: The certificate of `tls_port`, which is for the address HOST.
    authority: str

    def url(self, virtual_host, user="windward"):
        return f"amqp://{user}:{quote(PASSWORD, safe='')}@{HOST}:{self.port}/{virtual_host}"

    def tls_url(self, host=HOST):
        return f"amqps://windward:{quote(PASSWORD, safe='')}@{host}:{self.tls_port}/classic"


@contextlib.contextmanager
def rabbitmq():
    """Run RabbitMQ, with its own Erlang port mapper."""
    # The script in conda's `bin` would first change to a folder of the installation.
    program = find_program("RabbitMQ", [f"{RABBITMQ}/lib/rabbitmq/sbin/rabbitmq-server", "rabbitmq-server"])
    epmd, epmd_port = find_program("RabbitMQ", [f"{RABBITMQ}/bin/epmd", "epmd"]), free_port()
    with server_folder() as folder, server_folder() as epmd_folder:
        server = RabbitMQ(free_port(), free_port(), certificate(folder)[1])
        (folder / "definitions.json").write_text(json.dumps(_definitions()))
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = {HOST}:{server.port}\n"
            f"listeners.ssl.1 = {HOST}:{server.tls_port}\n"
            f"ssl_options.certfile = {folder}/server.pem\n"
            f"ssl_options.keyfile = {folder}/server.key\n"
            "ssl_options.verify = verify_none\n"
            f"load_definitions = {folder}/definitions.json\n"
            "disk_free_limit.absolute = 1MB\n"
            # RabbitMQ 4.3 refuses both by default.
            "deprecated_features.permit.transient_nonexcl_queues = false\n"
            "deprecated_features.permit.global_qos = false\n"
        )
        environment = {
            "PATH": f"{Path(epmd).parent}{os.pathsep}{os.defpath}",
            "HOME": folder,
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": epmd_port,
            "ERL_AFLAGS": "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": "windward@localhost",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_CONF_ENV_FILE": folder / "none",
            "RABBITMQ_CONFIG_FILE": folder / "rabbitmq.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
            "RABBITMQ_MNESIA_BASE": folder / "data",
            "RABBITMQ_LOG_BASE": folder,
            "RABBITMQ_LOGS": "-",
            # With this the script becomes the server, so that one signal ends it.
            "RABBITMQ_ALLOW_INPUT": "yes",
        }
        command = ["env", "-i", *(f"{name}={value}" for name, value in environment.items()), program, "-noinput"]

        def connect():
            with kombu.Connection(server.url("quorum")) as connection:
                connection.ensure_connection(max_retries=0)
            _is_listening(server.tls_port)()

        epmd_command = [epmd, "-address", HOST, "-port", str(epmd_port)]
        with (
            run_server(epmd_command, epmd_folder, signal.SIGKILL, _is_listening(epmd_port)),
            run_server(command, folder, signal.SIGKILL, connect),
        ):
            yield server


def _definitions():
    kinds, readable = ("classic", "quorum"), {"windward": ".*", "writer": r"^windward\.events$"}
    return {
        "vhosts": [{"name": kind, "metadata": {"default_queue_type": kind}} for kind in kinds],
        "users": [{"name": user, "password": PASSWORD, "tags": []} for user in readable],
        "permissions": [
            {"user": user, "vhost": kind, "configure": ".*", "write": ".*", "read": pattern}
            for user, pattern in readable.items()
            for kind in kinds
        ],
    }


@contextlib.contextmanager
def redis_with(configuration, *options, port):
    """Run Redis with a configuration file, which Sentinel needs and rewrites."""
    program = find_program("Redis", ["redis-server"])
    with server_folder() as folder:
        (folder / "redis.conf").write_text(f'bind {HOST}\nsave ""\n{configuration}\n')
        (folder / "redis.conf").chmod(0o666)
        with run_server([program, "redis.conf", *options], folder, signal.SIGKILL, _is_listening(port)):
            yield


@contextlib.contextmanager
def redis_with_tls(*, needs_client_certificate=False):
    """Run Redis with TLS. Yield its port and a folder with `server.pem` and `server.key`, which clients can use too."""
    port = free_port()
    with server_folder() as folder:
        certificate(folder)
        with redis_with(_tls_configuration(port, folder, needs_client_certificate), port=port):
            yield port, folder


@contextlib.contextmanager
def sentinel_with_tls(master_port, folder):
    """Run a Sentinel that monitors a `redis_with_tls`, and yield its port."""
    port = free_port()
    monitoring = f"tls-replication yes\nsentinel monitor {MASTER_NAME} {HOST} {master_port} 1"
    with redis_with(f"{_tls_configuration(port, folder)}\n{monitoring}", "--sentinel", port=port):
        yield port


def _tls_configuration(port, folder, needs_client_certificate=False):
    return (
        f"port 0\ntls-port {port}\ntls-cert-file {folder}/server.pem\ntls-key-file {folder}/server.key\n"
        f"tls-ca-cert-file {folder}/server.pem\ntls-auth-clients {'yes' if needs_client_certificate else 'no'}"
    )


@dataclass(frozen=True)
class Sentinel:
    """A running Sentinel with its Redis master and replica."""

    port: int
    #: Closing it kills the master.
    master: contextlib.ExitStack
    replica_port: int
    password: str = "for-sentinel"
    redis_password: str = "for-redis"


@contextlib.contextmanager
def sentinel():
    """Run a Sentinel, a Redis master and a replica."""
    master_port = free_port()
    with contextlib.ExitStack() as master:
        server = Sentinel(free_port(), master, free_port())
        shared = f"requirepass {server.redis_password}\nmasterauth {server.redis_password}\nrepl-diskless-sync-delay 0"
        master.enter_context(redis_with(f"port {master_port}\n{shared}", port=master_port))
        replica = f"port {server.replica_port}\n{shared}\nreplicaof {HOST} {master_port}"
        monitoring = (
            f"port {server.port}\nrequirepass {server.password}\n"
            f"sentinel monitor {MASTER_NAME} {HOST} {master_port} 1\n"
            f"sentinel auth-pass {MASTER_NAME} {server.redis_password}\n"
            f"sentinel known-replica {MASTER_NAME} {HOST} {server.replica_port}\n"
            f"sentinel down-after-milliseconds {MASTER_NAME} 1500\n"
            f"sentinel failover-timeout {MASTER_NAME} 5000"
        )
        with redis_with(replica, port=server.replica_port), redis_with(monitoring, "--sentinel", port=server.port):
            yield server
