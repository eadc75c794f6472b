"""Takes each message to its handler, and turns the result or the refusal into a reply."""

from collections.abc import Callable
from typing import Any, cast

import msgspec

from windward.model.errors import WindwardError
from windward.model.ids import MAX_ID_LENGTH
from windward.model.nodes import ExecutorName
from windward.protocol import commands
from windward.protocol.jobs import FilterResult, TimetableResult
from windward.protocol.reports import (
    STALE_LAUNCH,
    CallbacksDone,
    Finished,
    Interrupted,
    NotStarted,
    OfferDelayed,
    OfferRevoked,
    Rendered,
    SensorSleeping,
    Started,
    Suspended,
    TriggerFired,
)
from windward.protocol.task_api import ClaimScratch, PushXCom, Reply, SetState, SetVariable
from windward.protocol.worker_api import Claim, TaskMessage
from windward.scheduler import (
    admin,
    audit,
    backfills,
    clear_and_mark,
    dag_sync,
    pauses,
    runner_calls,
    runs,
    tasks,
    waits,
)
from windward.scheduler.assets import events, filters, watchers
from windward.scheduler.messages import FileParsed, FileRemoved, InboxMessage, Message, Stopping
from windward.scheduler.step import Step
from windward.scheduler.tick import follow_up
from windward.store import inbox
from windward.store.objects import blobs

_NO_SHARED_SCRATCH = (
    "scratch is a folder in the server's home, and this task runs on a worker. "
    "Set the server's [storage] scratch_path to a URL, or to a folder that every machine mounts."
)

_HANDLERS: dict[type, Callable[[Step, Any], object]] = {
    Claim: tasks.claimed,
    OfferDelayed: tasks.delayed,
    OfferRevoked: tasks.recalled,
    Started: tasks.started,
    PushXCom: tasks.push_xcom,
    ClaimScratch: tasks.claim_scratch,
    SetState: tasks.set_value,
    Rendered: tasks.rendered,
    SensorSleeping: tasks.dozing,
    Suspended: tasks.suspended,
    TriggerFired: waits.fired,
    TimetableResult: runner_calls.answered,
    FilterResult: filters.answered,
    commands.AdvanceCursor: watchers.observe,
    Finished: tasks.finished,
    NotStarted: tasks.cut_off,
    Interrupted: tasks.cut_off,
    CallbacksDone: tasks.closed,
    FileParsed: dag_sync.on_file_parsed,
    FileRemoved: dag_sync.on_file_removed,
    commands.TriggerDagRun: runs.trigger,
    commands.ClearTaskInstances: clear_and_mark.clear,
    commands.MarkTaskInstances: clear_and_mark.mark,
    commands.MarkRuns: clear_and_mark.mark_runs,
    commands.SetNote: clear_and_mark.set_note,
    commands.SetXCom: clear_and_mark.set_xcom,
    commands.CreateBackfill: backfills.create,
    commands.UpdateBackfill: backfills.steer,
    commands.RespondToApproval: waits.respond,
    commands.EmitAssetEvent: events.emit_by_hand,
    commands.DropAssetEvents: events.drop_events,
    commands.DeleteRun: admin.delete_run,
    commands.DeleteDag: admin.delete_dag,
    commands.PruneRuns: admin.prune,
    commands.DropExpiredState: tasks.drop_expired,
    commands.SetPaused: pauses.set_paused,
    commands.SetPool: admin.set_one,
    commands.SetConnection: admin.set_one,
    SetVariable: admin.set_one,
    commands.SetMany: admin.set_many,
    commands.RotateKey: admin.rotate_key,
    commands.RepairRows: admin.repair_rows,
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
        case InboxMessage(row, command, by):
            # The reply commits with the effects, so a command applies once, or never if it was withdrawn.
            if inbox.is_unanswered(step.tx, row):
                inbox.set_reply(step.tx, row, msgspec.msgpack.encode(handle(step, command, by or None)))
            return Reply()
        case TaskMessage():
            return _handle_post(step, message)
        case commands.Batch():
            return _handle_together(step, message, actor)
    if isinstance(message, commands.Command) and (task := step.state.launches.get(getattr(message, "launch", ""))):
        actor = f"task {task.run.record.dag_id}.{task.spec.task_id}"
    step.actor = actor and actor[:MAX_ID_LENGTH]
    try:
        result = _HANDLERS[type(message)](step, message)
    except WindwardError as refusal:  # Handlers refuse before they change anything.
        masked = step.masker.mask(str(refusal))
        return Reply.from_error(refusal if masked == str(refusal) else type(refusal)(masked))
    if step.actor:
        audit.record(step, step.actor, message, result)
    return Reply.of(result)


def _handle_post(step: Step, post: TaskMessage) -> Reply:
    lease = step.state.leases.get(post.launch)
    if not lease or lease.holder != post.holder or post.serial < lease.serial:
        return Reply(error=STALE_LAUNCH)
    if post.serial == lease.serial:
        return (
            msgspec.msgpack.decode(step.cipher.decrypt(lease.reply, "Its reply"), type=Reply)
            if lease.reply
            else Reply()
        )
    offloaded = post.request.offloaded if isinstance(post.request, PushXCom) else None
    if offloaded and not blobs.is_pending(step.tx, offloaded.blob):
        # The server that relayed it has stopped waiting. Its serial stays free for the one that the worker repeats.
        return Reply(error="The value was given up before it could be committed. Set it again.")
    for progress in post.progress:
        handle(step, progress)
    lacks_scratch = lease.executor is not ExecutorName.LOCAL and not step.settings.storage.scratch_path
    if lacks_scratch and isinstance(post.request, ClaimScratch):
        reply = Reply(error=_NO_SHARED_SCRATCH)
    else:
        reply = handle(step, cast(Message, post.request)) if post.request else Reply()
    if step.state.leases.get(post.launch) is lease:
        sealed = step.cipher.encrypt(msgspec.msgpack.encode(reply)) if reply != Reply() else None
        step.changes.update(lease, serial=post.serial, reply=sealed)
    return reply


def _handle_together(step: Step, together: commands.Batch, actor: str | None) -> Reply:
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
