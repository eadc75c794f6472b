"""Celery workers for tests. Each is given only the broker's URL and a server's."""

import contextlib
import re
import signal
import subprocess

from support.instance import WAIT_TIMEOUT, clean_environment


def celery_settings(broker):
    """Return the variables that make a server use CeleryExecutor with this broker."""
    return {"WINDWARD__CORE__EXECUTOR": "CeleryExecutor", "WINDWARD__CELERY__BROKER_URL": broker}


class CeleryWorker(contextlib.AbstractContextManager):
    """A `windward celery worker` process for `instance`, which it reaches at the URL `server`.

    Its tasks find the worker's name in the variable WORKER.
    """

    def __init__(self, instance, name, *words, server=None, prefix=(), home=None, **more):
        self.instance, self.log = instance, instance.root / f"{name}.log"
        self.home = home or instance.root / name
        environment = clean_environment() | {
            "WINDWARD_HOME": str(self.home),
            **{name: text for name, text in instance.environment.items() if name.startswith("WINDWARD__CELERY")},
            "WINDWARD__API__BASE_URL": server or f"http://127.0.0.1:{instance.port}",
            "SIGNALS": instance.environment["SIGNALS"],
            "WORKER": name,
            **more,
        }
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [*prefix, *instance.command, "celery", "worker", "--name", name, *words],
                cwd=instance.root,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        self.wait_for_output("is ready")
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)

    @property
    def output(self):
        return self.log.read_text("utf-8", "replace")

    def wait_for_output(self, pattern):
        def found():
            ended, match = self.process.poll() is not None, re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return self.instance.wait(found, f"for {pattern!r}")

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(WAIT_TIMEOUT)
