"""Takes each message to its handler, and turns the result or the refusal into a reply."""

from collections.abc import Callable
from typing import Any, cast

import msgspec

from windward.model.errors import WindwardError
from windward.model.fleet import ExecutorName
from windward.model.ids import MAX_ID_LENGTH
from windward.protocol import commands
from windward.protocol.jobs import Consulted, Examined
from windward.protocol.reports import (
    DISOWNED,
    Closed,
    Delayed,
    Dozing,
    Finished,
    Fired,
    Interrupted,
    NotStarted,
    Recalled,
    Rendered,
    Started,
    Suspended,
)
from windward.protocol.requests import ClaimScratch, PushXCom, Reply, SetState, SetVariable
from windward.protocol.workers import Claim, Post
from windward.scheduler.advancing import follow_up
from windward.scheduler.handlers import (
    admin,
    assets,
    auditing,
    backfills,
    catalog,
    consulting,
    damage,
    deleting,
    gates,
    pauses,
    repairs,
    runs,
    state_stores,
    tasks,
    waits,
    watchers,
)
from windward.scheduler.messages import FileGone, FileLoaded, FromInbox, Message, Stopping
from windward.scheduler.step import Step
from windward.store import blobs, inbox

_NO_SHARED_SCRATCH = (
    "scratch is a folder in the server's home, and this task runs on a worker. "
    "Set the server's [storage] scratch_path to a URL, or to a folder that every machine mounts."
)

_HANDLERS: dict[type, Callable[[Step, Any], object]] = {
    Claim: tasks.claimed,
    Delayed: tasks.delayed,
    Recalled: tasks.recalled,
    Started: tasks.started,
    PushXCom: tasks.push_xcom,
    ClaimScratch: tasks.claim_scratch,
    SetState: state_stores.set_value,
    Rendered: tasks.rendered,
    Dozing: tasks.dozing,
    Suspended: tasks.suspended,
    Fired: waits.fired,
    Consulted: consulting.answered,
    Examined: gates.answered,
    commands.Observe: watchers.observe,
    Finished: tasks.finished,
    NotStarted: tasks.cut_off,
    Interrupted: tasks.cut_off,
    Closed: tasks.closed,
    FileLoaded: catalog.file_loaded,
    FileGone: catalog.file_gone,
    commands.Trigger: runs.trigger,
    commands.Clear: repairs.clear,
    commands.Mark: repairs.mark,
    commands.MarkRuns: repairs.mark_runs,
    commands.SetNote: repairs.set_note,
    commands.SetXCom: repairs.set_xcom,
    commands.CreateBackfill: backfills.create,
    commands.SteerBackfill: backfills.steer,
    commands.Respond: waits.respond,
    commands.EmitEvent: assets.emit_by_hand,
    commands.DropEvents: assets.drop_events,
    commands.DeleteRun: deleting.delete_run,
    commands.DeleteDag: deleting.delete_dag,
    commands.Prune: deleting.prune,
    commands.DropExpiredState: state_stores.drop_expired,
    commands.SetPaused: pauses.set_paused,
    commands.SetPool: admin.set_one,
    commands.SetConnection: admin.set_one,
    SetVariable: admin.set_one,
    commands.SetMany: admin.set_many,
    commands.RotateKey: admin.rotate_key,
    commands.RepairRows: damage.repair_rows,
}


class HalfDoneError(Exception):
    """A part of a `Together` was refused after others had been applied."""

    def __init__(self, refusal: Reply) -> None:
        self.refusal = refusal


def handle(step: Step, message: Message, actor: str | None = None) -> Reply:
    match message:
        case Reply():
            return message
        case Stopping():
            return Reply()
        case FromInbox(row, command, by):
            # The reply commits with the effects, so a command applies once, or never if it was withdrawn.
            if inbox.is_waiting(step.tx, row):
                inbox.answer(step.tx, row, msgspec.msgpack.encode(handle(step, command, by or None)))
            return Reply()
        case Post():
            return _handle_post(step, message)
        case commands.Together():
            return _handle_together(step, message, actor)
    if isinstance(message, commands.Command) and (task := step.state.launches.get(getattr(message, "launch", ""))):
        actor = f"task {task.run.record.dag_id}.{task.spec.task_id}"
    step.actor = actor and actor[:MAX_ID_LENGTH]
    try:
        result = _HANDLERS[type(message)](step, message)
    except WindwardError as refusal:  # Handlers refuse before they change anything.
        masked = step.masker.mask(str(refusal))
        return Reply.refusing(refusal if masked == str(refusal) else type(refusal)(masked))
    if step.actor:
        auditing.record(step, step.actor, message, result)
    return Reply.of(result)


def _handle_post(step: Step, post: Post) -> Reply:
    lease = step.state.leases.get(post.launch)
    if not lease or lease.holder != post.holder or post.serial < lease.serial:
        return Reply(error=DISOWNED)
    if post.serial == lease.serial:
        return (
            msgspec.msgpack.decode(step.cipher.decrypt(lease.reply, "Its reply"), type=Reply)
            if lease.reply
            else Reply()
        )
    offloaded = post.asked.offloaded if isinstance(post.asked, PushXCom) else None
    if offloaded and not blobs.is_pending(step.tx, offloaded.blob):
        # The server that relayed it has stopped waiting. Its serial stays free for the one that the worker repeats.
        return Reply(error="The value was given up before it could be committed. Set it again.")
    for progress in post.told:
        handle(step, progress)
    lacks_scratch = lease.executor is not ExecutorName.LOCAL and not step.settings.storage.scratch_path
    if lacks_scratch and isinstance(post.asked, ClaimScratch):
        reply = Reply(error=_NO_SHARED_SCRATCH)
    else:
        reply = handle(step, cast(Message, post.asked)) if post.asked else Reply()
    if step.state.leases.get(post.launch) is lease:
        sealed = step.cipher.encrypt(msgspec.msgpack.encode(reply)) if reply != Reply() else None
        step.changes.update(lease, serial=post.serial, reply=sealed)
    return reply


def _handle_together(step: Step, together: commands.Together, actor: str | None) -> Reply:
    replies: list[Reply] = []
    for part in together.commands:
        reply = handle(step, part, actor)
        if reply.error is not None:
            if replies:
                raise HalfDoneError(reply)
            return reply
        replies.append(reply)
        follow_up(step)
    return Reply.of(replies)
