"""Real servers for tests. Each listens on a free port of the loopback address, and stops when its block ends."""

import asyncio
import contextlib
import email
import email.policy
import ipaddress
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from http.server import ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import quote

import pytest

HOST = "127.0.0.1"
#: Has characters that a URL must escape.
PASSWORD = "s3cr@t/w:rd"
START_TIMEOUT = 60
#: Where .ci/run installs it.
MYSQLD = "/opt/windward-mysql/bin/mysqld"
#: How to install each program that a test may need.
INSTALL = {
    "Chromium": "apt install chromium",
    "Docker Compose": "micromamba install -c conda-forge docker-compose",
    "Kubernetes": "micromamba install -c conda-forge etcd kubernetes-server",
    "MariaDB": "apt install mariadb-server",
    "MySQL": "apt install mariadb-server` or `brew install mysql",
    "PgBouncer": "apt install pgbouncer` or `brew install pgbouncer",
    "PostgreSQL": "apt install postgresql` or `brew install postgresql",
    "RabbitMQ": "micromamba install -c conda-forge rabbitmq-server",
    "Redis": "apt install redis-server` or `brew install redis",
    "git": "apt install git",
    "iproute2": "apt install iproute2",
    "pkg-config": "apt install pkg-config",
}


@dataclass(frozen=True)
class Database:
    """A database server with one empty database, and a login that may create more."""

    port: int
    host: str = HOST
    login: str = "windward"
    password: str = PASSWORD
    name: str = "windward"

    def url(self, scheme, name=None):
        return f"{scheme}://{self.login}:{quote(self.password, safe='')}@{self.host}:{self.port}/{name or self.name}"


@dataclass
class Mailbox:
    """An SMTP server's address and the mail that it has received. It rejects mail to `unknown@...`."""

    port: int
    host: str = HOST
    #: As aiosmtpd gives them: with `mail_from`, `rcpt_tos` and `content`.
    envelopes: list = field(default_factory=list)

    @property
    def messages(self):
        return [email.message_from_bytes(mail.content, policy=email.policy.default) for mail in self.envelopes]

    async def handle_DATA(self, server, session, envelope):
        self.envelopes.append(envelope)
        return "250 OK"

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("unknown@"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"


@dataclass(frozen=True)
class Bucket:
    """An S3 server with one empty bucket."""

    endpoint: str
    name: str = "windward"
    key: str = "testing"
    secret: str = "testing-secret"

    @property
    def url(self):
        return f"s3://{self.name}"

    @property
    def environment(self):
        """The variables that point a process at this server, and keep it from looking for any other."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def files(self):
        """An fsspec file system for the server, which caches no listings."""
        import s3fs

        return s3fs.S3FileSystem(
            endpoint_url=self.endpoint,
            key=self.key,
            secret=self.secret,
            use_listings_cache=False,
        )


def free_port():
    with socket.create_server((HOST, 0)) as taken:
        return taken.getsockname()[1]


@contextlib.contextmanager
def postgres(*settings):
    """Run PostgreSQL with extra command-line `settings`, and yield a `Database`."""
    import psycopg

    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    programs = Path(find_program("PostgreSQL", ["initdb"], debian)).resolve().parent
    server = Database(free_port())
    with server_folder() as folder:
        (folder / "password").write_text(server.password)
        (folder / "password").chmod(0o644)
        setup = f"-D data -U {server.login} --pwfile=password --auth=scram-sha-256 -E UTF8 --locale=C --no-sync"
        _run([programs / "initdb", *setup.split()], folder)
        options = f"-D data -h {HOST} -p {server.port} -c unix_socket_directories= -c fsync=off"

        def create():
            with psycopg.connect(server.url("postgresql", "postgres"), autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {server.name}")

        # SIGINT, since on SIGTERM it would wait for every client to leave.
        with run_server([programs / "postgres", *options.split(), *settings], folder, signal.SIGINT, create):
            yield server


@contextlib.contextmanager
def pgbouncer(server):
    """Run PgBouncer in transaction mode in front of a PostgreSQL server, and yield its `Database`."""
    import psycopg

    program = find_program("PgBouncer", ["pgbouncer"], ["/usr/sbin"])
    pooled = Database(free_port())
    with server_folder() as folder:
        (folder / "users.txt").write_text(f'"{server.login}" "{server.password}"\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={server.host} port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {pooled.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users.txt\npool_mode = transaction\n"
            # Each transaction gets the next session, and none keeps anything.
            "server_round_robin = 1\nserver_reset_query = DISCARD ALL\nserver_reset_query_always = 1\n"
        )
        for name in ("users.txt", "pgbouncer.ini"):
            (folder / name).chmod(0o644)
        command = [program, "pgbouncer.ini"]
        with run_server(command, folder, signal.SIGKILL, lambda: psycopg.connect(pooled.url("postgresql")).close()):
            yield pooled


@contextlib.contextmanager
def mysql(*settings):
    """Run MySQL, or MariaDB if there is no MySQL, and yield a `Database`. TEST_MYSQLD chooses the program."""
    import pymysql

    program = find_program("MySQL", [os.environ.get("TEST_MYSQLD", MYSQLD), "mysqld"], ["/usr/sbin", "/usr/libexec"])
    server = Database(free_port())
    with server_folder() as folder:
        shared = ["--no-defaults", f"--datadir={folder}/data", f"--tmpdir={folder}"]
        if b"MariaDB" in subprocess.check_output([program, "--version"]):
            shared.append("--innodb-log-file-size=8M")
            _run(
                [find_program("MariaDB", ["mariadb-install-db", "mysql_install_db"]), *shared, "--skip-test-db"], folder
            )
        else:
            shared += ["--skip-log-bin", "--performance-schema=off", "--innodb-doublewrite=off"]
            shared += ["--innodb-flush-method=nosync", "--loose-innodb-log-writer-threads=off"]
            _run([program, *shared, "--initialize-insecure"], folder)
            shared.append("--loose-mysqlx=off")
        (folder / "start.sql").write_text(
            f"CREATE DATABASE {server.name} CHARACTER SET utf8mb4;\n"
            f"CREATE USER {server.login}@'{HOST}' IDENTIFIED BY '{server.password}';\n"
            f"GRANT ALL ON *.* TO {server.login}@'{HOST}' WITH GRANT OPTION;\n"
        )
        (folder / "start.sql").chmod(0o644)
        options = [f"--bind-address={HOST}", f"--port={server.port}", f"--socket={folder}/socket", "--local-infile"]
        options += ["--secure-file-priv="]
        options += [f"--init-file={folder}/start.sql", "--skip-name-resolve", "--innodb-flush-log-at-trx-commit=0"]

        def connect():
            pymysql.connect(host=HOST, port=server.port, user=server.login, password=server.password).close()

        with run_server([program, *shared, *options, *settings], folder, signal.SIGKILL, connect):
            yield server


@contextlib.contextmanager
def redis(port=None):
    """Run Redis without persistence, and yield its URL."""
    program, port = find_program("Redis", ["redis-server"]), port or free_port()
    command = [program, "--bind", HOST, "--port", str(port), "--save", ""]
    with (
        server_folder() as folder,
        run_server(command, folder, signal.SIGKILL, lambda: socket.create_connection((HOST, port)).close()),
    ):
        yield f"redis://{HOST}:{port}/0"


@contextlib.contextmanager
def smtp(*, starttls=None, tls=None, login=None):
    """Run an SMTP server and yield its `Mailbox`.

    `starttls` and `tls` take a server's SSLContext. With a `login`, senders must authenticate with it and PASSWORD.
    """
    from aiosmtpd.controller import Controller
    from aiosmtpd.smtp import AuthResult

    def authenticate(server, session, envelope, mechanism, given):
        return AuthResult(success=tuple(given) == (login.encode(), PASSWORD.encode()), handled=False)

    mailbox = Mailbox(free_port())
    options = {"authenticator": authenticate, "auth_required": True} if login else {}
    options |= {"ssl_context": tls, "tls_context": starttls, "server_hostname": "localhost"}
    controller = Controller(mailbox, HOST, mailbox.port, ready_timeout=START_TIMEOUT, **options)
    controller.start()
    try:
        yield mailbox
    finally:
        controller.stop()


@contextlib.contextmanager
def http(handler, *, tls=None):
    """Run an HTTP server with a BaseHTTPRequestHandler, and yield its base URL."""
    with ThreadingHTTPServer((HOST, 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield f"{'https' if tls else 'http'}://{HOST}:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


@contextlib.contextmanager
def s3():
    """Run moto's S3 server and yield a `Bucket`. Until the block ends, `Bucket.environment` is set in this process."""
    port = free_port()
    bucket = Bucket(f"http://{HOST}:{port}")

    def create():
        socket.create_connection((HOST, port)).close()
        bucket.files.call_s3("create_bucket", Bucket=bucket.name)

    command = [sys.executable, "-m", "moto.server", "--host", HOST, "--port", str(port)]
    with (
        mock.patch.dict(os.environ, bucket.environment),
        tempfile.TemporaryDirectory(prefix="windward-") as folder,
        run_server(command, Path(folder), signal.SIGKILL, create, unprivileged=False),
    ):
        yield bucket


@contextlib.contextmanager
def ssh(folder):
    """Run an SSH and SFTP server that accepts one key, and yield the fields of a connection to it."""
    import asyncssh

    async def run(process):
        command = await asyncio.create_subprocess_shell(process.command, stdout=subprocess.PIPE)
        process.stdout.write((await command.communicate())[0])
        process.exit(command.returncode)

    async def listen():
        host, user = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
        user.write_private_key(folder / "ssh.key")
        keys = {
            "server_host_keys": [host],
            "authorized_client_keys": asyncssh.import_authorized_keys(user.export_public_key().decode()),
        }
        return await asyncssh.listen(HOST, 0, process_factory=run, sftp_factory=True, encoding=None, **keys)

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        server = loop.run_until_complete(listen())
        (thread := threading.Thread(target=loop.run_forever)).start()
        try:
            extra = {"key_file": str(folder / "ssh.key"), "look_for_keys": "false", "no_host_key_check": "true"}
            yield {"host": HOST, "port": server.get_port(), "login": "ada", "extra": extra}
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            server.close()


def certificate(folder):
    """Create a self-signed certificate for HOST. Return a server's SSLContext and the certificate's path."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=Windward tests")
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    (folder / "server.pem").write_bytes(signed.public_bytes(Encoding.PEM))
    (folder / "server.key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return context, str(folder / "server.pem")


def skip_or_fail(reason):
    """Skip a test because the machine lacks something. In CI, where everything must be installed, fail it."""
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def find_program(product, names, folders=()):
    """Return the path of the first of `names` on PATH or in `folders`. Skip the test if there is none."""
    path = os.pathsep.join([os.environ.get("PATH", ""), *map(str, folders)])
    for name in names:
        if found := shutil.which(name, path=path):
            return found
    return skip_or_fail(f"This needs {product}, and there is no {names[-1]} on PATH. Try `{INSTALL[product]}`.")


def _unprivileged():
    """Return the Popen arguments that drop root's privileges. Neither PostgreSQL nor MySQL runs as root."""
    return {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


@contextlib.contextmanager
def server_folder():
    """Yield a temporary folder that an unprivileged server may write to."""
    # Not under pytest's tmp_path, which only the current user may enter.
    with tempfile.TemporaryDirectory(prefix="windward-", ignore_cleanup_errors=True) as name:
        if owner := _unprivileged():
            os.chown(name, owner["user"], owner["group"])
        yield Path(name)


def _run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False, **_unprivileged())
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def run_server(command, folder, stop_signal, first_use, *, unprivileged=True):
    """Run a server until the block ends. It counts as started once `first_use()` does not raise."""
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, stdout=log, stderr=log, **(_unprivileged() if unprivileged else {})
        )
    try:
        deadline = time.monotonic() + START_TIMEOUT
        while True:
            try:
                first_use()
                break
            except Exception as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{(folder / 'log').read_text()}") from error
                time.sleep(0.05)
        yield
    finally:
        process.send_signal(stop_signal)
        process.wait()
