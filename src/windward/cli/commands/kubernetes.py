import asyncio
import os
import socket

import click

from windward.cli import options, output, signals
from windward.executors.loader import require_extra
from windward.model.errors import WindwardError
from windward.model.nodes import NodeKind
from windward.protocol.pods import TOKEN_VARIABLE
from windward.settings import Settings, load_settings

#: Within the 30 s that Kubernetes allows by default.
STOP_PATIENCE = 20

command = options.Group("kubernetes", help="What runs in a task's pod.")


@command.command("run-task")
@click.argument("launch")
def run_task(launch: str) -> None:
    """Run one task for the server at [api] base_url. KubernetesExecutor gives each of its pods this command.

    The exit status is 0 if the server was told how the task ended, however that was.
    """
    require_extra("kubernetes")
    if not (token := os.environ.pop(TOKEN_VARIABLE, "")):
        raise WindwardError(f"{TOKEN_VARIABLE} is not set. To run a task by hand, use `windward tasks test`.")
    signals.log_to_terminal()
    asyncio.run(_work(load_settings(), launch, token))


async def _work(settings: Settings, launch: str, token: str) -> None:
    from windward.async_utils import service_group
    from windward.worker.worker import running_worker

    name, stop = os.environ.get("HOSTNAME") or socket.gethostname(), asyncio.Event()
    async with running_worker(settings, NodeKind.POD, name=name, queues=[], slots=1) as me, service_group() as group:
        signals.on_stop(stop.set)
        output.say(f"Working for {settings.base_url}, which has the task's log.")
        me.take(launch, token)
        done = group.create_task(me.drain())
        await asyncio.wait([done, group.create_task(stop.wait())], return_when=asyncio.FIRST_COMPLETED)
        if not done.done():
            # This counts as a relaunch, since the task's own use of disk or time may be what ends its pod each time.
            stopping = me.lease_holder.shut_down(
                f"its pod {name} was evicted, deleted or past its deadline", planned=False
            )
            await asyncio.wait([group.create_task(stopping)], timeout=STOP_PATIENCE)
            if not (await asyncio.wait([done], timeout=0.1))[0]:
                raise WindwardError("The pod was stopped before it could report to a server.")
