"""Sends each message to its handler, and turns the handler's result or error into a reply."""

from typing import cast

import msgspec

from windward.model.errors import WindwardError
from windward.model.ids import MAX_ID_LENGTH
from windward.model.nodes import ExecutorName
from windward.protocol import commands, reports, task_api
from windward.protocol.task_api import Reply
from windward.protocol.worker_api import Claim, TaskMessage
from windward.scheduler import audit, bulk, handlers
from windward.scheduler.messages import Barrier, InboxMessage, Message, Stopping
from windward.scheduler.step import Step
from windward.store import inbox
from windward.store.objects import blobs

_NO_SHARED_SCRATCH = (
    "scratch is a folder in the server's home, and this task runs on a worker. "
    "Set the server's [storage] scratch_path to a URL, or to a folder that every machine mounts."
)


def handle(step: Step, message: Message) -> Reply:
    """Apply one message and return its reply."""
    match message:
        case Reply():
            return message
        case Stopping() | Barrier():
            return Reply()
        case InboxMessage(row, Claim() | TaskMessage() as forwarded):
            # A worker's message is safe to apply twice, or after its sender gave up, so its row need not be read.
            encoded = msgspec.msgpack.encode(handle(step, forwarded))
            inbox.set_reply_in_batch(step.unflushed_tx, step.batch, row, encoded)
            return Reply()
        case InboxMessage():
            _handle_inbox_message(step, message)
            return Reply()
        case TaskMessage():
            return _handle_task_message(step, message)
    reply = _apply(step, message)
    assert reply
    return reply


def _handle_inbox_message(step: Step, message: InboxMessage) -> None:
    """Apply a message once, or never if its sender gave up: its reply or its acceptance commits with its effects."""
    if not inbox.is_waiting(step.unflushed_tx, message.row):
        return
    if isinstance(message.command, Reply):
        reply: Reply | None = message.command
    else:
        reply = _apply(step, message.command, message.actor, message.row)
    if reply:
        inbox.set_reply(step.unflushed_tx, message.row, msgspec.msgpack.encode(reply))


def _apply(step: Step, message: Message, actor: str = "", row: str | None = None) -> Reply | None:
    """Return the reply to a message, or None if it has become a bulk command. One with an `actor` is audited."""
    if isinstance(message, commands.Command) and (task := step.state.launches.get(getattr(message, "launch", ""))):
        actor = f"task {task.run.record.dag_id}.{task.spec.task_id}"
    step.actor = actor[:MAX_ID_LENGTH] or None
    if bulk.has_operations(message):
        return bulk.start(step, cast(commands.Command, message), row)
    try:
        result = handlers.call(step, message)
    except WindwardError as error:
        return step.error_reply(error)
    audit.record(step, message, result)
    return Reply.of(result)


def _handle_task_message(step: Step, message: TaskMessage) -> Reply:
    """Apply a worker's numbered message exactly once. One that is sent again gets the stored reply."""
    lease = step.state.leases.get(message.launch)
    if not lease or lease.holder != message.holder or message.serial < lease.serial:
        return Reply(error=reports.STALE_LAUNCH)
    if message.serial == lease.serial:
        if not lease.reply:
            return Reply()
        return msgspec.msgpack.decode(step.cipher.decrypt(lease.reply, "Its reply"), type=Reply)
    request = message.request
    offloaded = request.offloaded if isinstance(request, task_api.PushXCom) else None
    if offloaded and not blobs.is_pending(step.unflushed_tx, offloaded.blob):
        # The forwarding server timed out. Do not record the serial, so that the worker can send the message again.
        return Reply(error="Storing the XCom timed out before it was committed. Push it again.")
    for report in message.progress:
        handle(step, report)
    lacks_scratch = lease.executor is not ExecutorName.LOCAL and not step.settings.storage.scratch_path
    if lacks_scratch and isinstance(request, task_api.ClaimScratch):
        reply = Reply(error=_NO_SHARED_SCRATCH)
    else:
        reply = handle(step, cast(Message, request)) if request else Reply()
    if step.state.leases.get(message.launch) is lease:
        encrypted = step.cipher.encrypt(msgspec.msgpack.encode(reply)) if reply != Reply() else None
        step.changes.update(lease, serial=message.serial, reply=encrypted)
    return reply
