"""The handler of each message that takes a bounded amount of work. `bulk` has the table for the other commands."""

from collections.abc import Callable
from typing import Any

from windward.protocol import commands, jobs, reports, task_api
from windward.protocol.worker_api import Claim
from windward.scheduler import (
    admin,
    clear_and_mark,
    custom_timetables,
    dag_sync,
    event_stream,
    mutations,
    runs,
    tasks,
    waits,
)
from windward.scheduler.assets import events, filters, watchers
from windward.scheduler.messages import FileParsed, FileRemoved, PluginsChanged, RestartTriggers
from windward.scheduler.step import Step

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
    jobs.MutationResult: mutations.on_result,
    RestartTriggers: waits.restart_triggers,
    FileParsed: dag_sync.on_file_parsed,
    FileRemoved: dag_sync.on_file_removed,
    PluginsChanged: event_stream.on_plugins_changed,
    # Commands, from users and from tasks.
    commands.TriggerDagRun: runs.trigger,
    commands.SetNote: clear_and_mark.set_note,
    commands.SetXCom: clear_and_mark.set_xcom,
    commands.AnswerQuestion: waits.answer_question,
    commands.EmitAssetEvent: events.emit_manually,
    commands.DropAssetEvents: events.drop_events,
    commands.SetPool: admin.set_one,
    commands.SetConnection: admin.set_one,
    task_api.SetVariable: admin.set_one,
    commands.RepairRows: admin.repair_rows,
}


def call(step: Step, message: object) -> object:
    """Apply a message, and return its result."""
    return _HANDLERS[type(message)](step, message)
