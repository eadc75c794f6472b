"""Sends each message to its handler, and turns the handler's result or error into a reply."""

from collections.abc import Callable
from typing import Any, cast

import msgspec

from windward.model.errors import WindwardError
from windward.model.ids import MAX_ID_LENGTH
from windward.model.nodes import ExecutorName
from windward.protocol import commands, jobs, reports, task_api
from windward.protocol.task_api import Reply
from windward.protocol.worker_api import Claim, TaskMessage
from windward.scheduler import admin, audit, backfills, clear_and_mark, custom_timetables, dag_sync, runs, tasks, waits
from windward.scheduler.assets import events, filters, watchers
from windward.scheduler.messages import (
    Barrier,
    FileParsed,
    FileRemoved,
    InboxMessage,
    Message,
    RestartTriggers,
    Stopping,
)
from windward.scheduler.scheduling_pass import apply_effects
from windward.scheduler.step import Step
from windward.store import inbox
from windward.store.objects import blobs

_NO_SHARED_SCRATCH = (
    "scratch is a folder in the server's home, and this task runs on a worker. "
    "Set the server's [storage] scratch_path to a URL, or to a folder that every machine mounts."
)

#: A handler that rejects its message raises `WindwardError` before it changes anything.
_HANDLERS: dict[type, Callable[[Step, Any], object]] = {
    # From executors and workers.
    Claim: tasks.on_claim,
    reports.OfferDelayed: tasks.on_offer_delayed,
    reports.OfferRevoked: tasks.on_offer_revoked,
    # From task processes and their supervisors.
    reports.Started: tasks.on_started,
    reports.Rendered: tasks.on_rendered,
    reports.SensorSleeping: tasks.on_sensor_sleep,
    reports.Suspended: tasks.on_suspended,
    reports.Finished: tasks.on_finished,
    reports.NotStarted: tasks.on_interrupted,
    reports.Interrupted: tasks.on_interrupted,
    reports.CallbacksDone: tasks.on_callbacks_done,
    task_api.PushXCom: tasks.push_xcom,
    task_api.ClaimScratch: tasks.claim_scratch,
    task_api.SetState: tasks.set_state_value,
    # From the triggerer, runner calls and the DAG processor.
    reports.TriggerFired: waits.on_trigger_fired,
    commands.AdvanceCursor: watchers.advance_cursor,
    jobs.TimetableResult: custom_timetables.on_result,
    jobs.FilterResult: filters.on_result,
    RestartTriggers: waits.restart_triggers,
    FileParsed: dag_sync.on_file_parsed,
    FileRemoved: dag_sync.on_file_removed,
    # Commands, from users and from tasks.
    commands.TriggerDagRun: runs.trigger,
    commands.SetPaused: runs.set_paused,
    commands.ClearTaskInstances: clear_and_mark.clear,
    commands.MarkTaskInstances: clear_and_mark.mark,
    commands.MarkRuns: clear_and_mark.mark_runs,
    commands.SetNote: clear_and_mark.set_note,
    commands.SetXCom: clear_and_mark.set_xcom,
    commands.CreateBackfill: backfills.create,
    commands.UpdateBackfill: backfills.update,
    commands.AnswerQuestion: waits.answer_question,
    commands.EmitAssetEvent: events.emit_manually,
    commands.DropAssetEvents: events.drop_events,
    commands.DeleteRun: admin.delete_run,
    commands.DeleteDag: admin.delete_dag,
    commands.PruneRuns: admin.prune,
    commands.DropExpiredState: admin.drop_expired_state,
    commands.SetPool: admin.set_one,
    commands.SetConnection: admin.set_one,
    task_api.SetVariable: admin.set_one,
    commands.SetMany: admin.set_many,
    commands.RotateKey: admin.rotate_key,
    commands.RepairRows: admin.repair_rows,
}


class PartialBatchError(Exception):
    """A command in a `Batch` was rejected after others had been applied, so the step must be rolled back."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


def handle(step: Step, message: Message, actor: str | None = None) -> Reply:
    """Apply one message and return its reply. A command with an `actor` is written to the audit log."""
    match message:
        case Reply():
            return message
        case Stopping() | Barrier():
            return Reply()
        case InboxMessage(row, command, sender):
            # The reply commits with the effects, so a command applies once, or never if its sender gave up.
            if inbox.is_unanswered(step.unflushed_tx, row):
                reply = handle(step, command, sender or None)
                inbox.set_reply(step.unflushed_tx, row, msgspec.msgpack.encode(reply))
            return Reply()
        case TaskMessage():
            return _handle_task_message(step, message)
        case commands.Batch():
            return _handle_batch(step, message, actor)
    if isinstance(message, commands.Command) and (task := step.state.launches.get(getattr(message, "launch", ""))):
        actor = f"task {task.run.record.dag_id}.{task.spec.task_id}"
    step.actor = actor[:MAX_ID_LENGTH] if actor else None
    try:
        result = _HANDLERS[type(message)](step, message)
    except WindwardError as error:
        masked = step.masker.mask(str(error))
        return Reply.from_error(error if masked == str(error) else type(error)(masked))
    if step.actor:
        audit.record(step, step.actor, message, result)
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


def _handle_batch(step: Step, batch: commands.Batch, actor: str | None) -> Reply:
    """Apply all commands of a batch, or none of them."""
    replies: list[Reply] = []
    for command in batch.commands:
        reply = handle(step, command, actor)
        if reply.error is not None:
            if replies:
                raise PartialBatchError(reply)
            return reply
        replies.append(reply)
        apply_effects(step)
    return Reply.of(replies)
