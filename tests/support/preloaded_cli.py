"""The `windward` command without its imports' half second, for a suite that calls it thousands of times.

A server has made the imports, and forks for each call. The call's own arguments, environment, folder and streams apply.
"""

import contextlib
import marshal
import os
import socket
import sys

#: These run for long, and so as themselves.
_REAL = ("standalone", "celery")


@contextlib.contextmanager
def command():
    """Gives its path."""
    import shlex
    import subprocess
    import tempfile
    from pathlib import Path

    with tempfile.TemporaryDirectory(prefix="windward-") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        script = Path(folder, "windward")
        script.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__, address])} "$@"\n')
        script.chmod(0o700)
        with subprocess.Popen([sys.executable, "-P", __file__], stdin=listener) as server:
            try:
                yield script
            finally:
                server.kill()


def _call(address, words):
    if words[0] in _REAL:
        os.execv(sys.executable, [sys.executable, "-m", "windward", *words])
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(address)
        socket.send_fds(line, [b"."], [0, 1, 2])
        line.sendall(marshal.dumps((words, dict(os.environ), os.getcwd())))
        line.shutdown(socket.SHUT_WR)
        sys.exit(int(line.recv(8)))


def _serve():
    import importlib
    import signal

    ours = ("cli.commands.dags", "cli.commands.tasks", "client")
    for name in (
        *(f"windward.{each}" for each in ours),
        "psycopg",
        "pymysql",
        *(f"sqlalchemy.dialects.{each}" for each in ("sqlite", "postgresql")),
    ):
        importlib.import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=os.dup(0))
    while True:
        with listener.accept()[0] as line:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                line.sendall(str(_answer(line)).encode())
                os._exit(0)


def _answer(line):
    import traceback

    from windward.cli import main

    for number, descriptor in enumerate(socket.recv_fds(line, 1, 3)[1]):
        os.dup2(descriptor, number)
    # The server's own were perhaps files, and would still try to seek.
    sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1, closefd=False) for number in (1, 2))
    words, environment, folder = marshal.loads(line.makefile("rb").read())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    status = 0
    try:
        main(words)
    except SystemExit as end:
        status = end.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except Exception:
        traceback.print_exc()
        status = 1
    sys.stdout.flush(), sys.stderr.flush()
    return status


if __name__ == "__main__":
    _call(sys.argv[1], sys.argv[2:]) if sys.argv[1:] else _serve()
