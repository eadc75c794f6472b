"""Applies commands whose work grows with their selection, with a bounded amount of work in each step.

Such a command is a list of operations: one, or several for a `Batch`. All are planned before any is applied, so a
command that is rejected changes nothing. If the work fits into one step, that is all. Otherwise the command becomes a
bulk command: each commit stores how far it has got, and any later scheduler continues from there.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from windward.model.errors import WindwardError
from windward.model.i18n import Phrase
from windward.protocol import commands, wire
from windward.protocol.task_api import Reply
from windward.scheduler import admin, backfills, clear_and_mark, deletion, handlers, runs
from windward.scheduler.operation import Operation, WorkPlan
from windward.scheduler.scheduling_pass import apply_effects
from windward.scheduler.state import BulkCommand
from windward.scheduler.step import Step
from windward.store import bulk_commands, inbox
from windward.store.bulk_commands import Position

_OPERATIONS: dict[type, type[Operation[Any]]] = {
    commands.ClearTaskInstances: clear_and_mark.Clear,
    commands.MarkTaskInstances: clear_and_mark.MarkTasks,
    commands.MarkRuns: clear_and_mark.MarkWholeRuns,
    commands.CreateBackfill: backfills.BackfillCreation,
    commands.UpdateBackfill: backfills.BackfillUpdate,
    commands.SetPaused: runs.PauseChange,
    commands.DeleteRun: deletion.DeleteRun,
    commands.DeleteDag: deletion.DeleteDag,
    commands.PruneRuns: deletion.Prune,
    commands.DropExpiredState: deletion.DropExpiredState,
    commands.SetMany: admin.SetMany,
    commands.RotateKey: admin.RotateKey,
}

_ENDED = object()
#: Parts of results, each with the index of its operation.
_Results = list[tuple[int, Raw]]


class PartlyAppliedError(Exception):
    """A command was rejected after this step had applied some of it, so the step must be rolled back."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


def has_operations(message: object) -> bool:
    """Return whether a message is a command for this module to apply."""
    return type(message) in _OPERATIONS or isinstance(message, commands.Batch)


def start(step: Step, command: commands.Command, row: str | None) -> Reply | None:
    """Apply a command and return its reply, or accept it as a bulk command and return None.

    Only a command with an inbox `row` can be stored. Any other is applied in this step, whatever its size.
    """
    bulk = BulkCommand(row or "", step.actor, command)
    execution = _Execution(step, bulk)
    try:
        if not (row and step.state.bulk.must_wait(bulk)) and execution.advance(step, bounded=row is not None):
            return _reply_from(command, bulk.results)
    except WindwardError as error:
        if execution.has_changed_anything:
            raise PartlyAppliedError(step.error_reply(error)) from None
        return step.error_reply(error)
    bulk_commands.add(step.unflushed_tx, bulk.id, step.state.counters.next_id())
    step.state.bulk.add(bulk)
    execution.save()
    return None


def advance(step: Step, bulk: BulkCommand) -> None:
    """Do one step's share of a bulk command, and store its reply if that ends it."""
    assert isinstance(bulk.execution, _Execution)
    try:
        has_ended = bulk.execution.advance(step, bounded=True)
    except WindwardError as error:
        fail(step, bulk, error)
        return
    apply_effects(step)
    bulk.execution.save()
    if has_ended:
        _end(step, bulk, Reply())


def fail(step: Step, bulk: BulkCommand, error: WindwardError) -> None:
    """End a bulk command with an error. What it has applied so far stays."""
    assert isinstance(bulk.execution, _Execution)
    if bulk.execution.has_changed_anything:
        message = Phrase("{error} The command stopped there, and its earlier changes stay.", error=error.args[0])
        error = type(error)(message)
    _end(step, bulk, step.error_reply(error))


def recover(step: Step) -> None:
    """Read the unfinished bulk commands into a new `State`."""
    for row, actor, position in bulk_commands.unfinished(step.tx):
        try:
            command = wire.decode(inbox.read_command(step.tx, row), commands.Command)
            stored = bulk_commands.get_plans(step.tx, row)
            plans = msgspec.msgpack.decode(stored, type=list[WorkPlan]) if stored else None
            bulk = BulkCommand(row, actor or None, command, **position._asdict())
            _Execution(step, bulk, plans)
        except (msgspec.DecodeError, WindwardError) as error:
            reply = Reply(error=f"The command was interrupted, and cannot be continued: {error}")
            bulk_commands.finish(step.tx, row, msgspec.msgpack.encode(reply))
        else:
            step.state.bulk.add(bulk)


def merged_reply(command: commands.Command, chunks: Sequence[bytes]) -> Reply:
    """Return the reply to a bulk command from its stored results. Its sender calls this, since they can be large."""
    return _reply_from(command, [part for chunk in chunks for part in msgspec.msgpack.decode(chunk, type=_Results)])


class _PlainCommand(Operation[Any]):
    """A command in a `Batch` that has a plain handler."""

    def subjects(self) -> set[str | type]:
        return set()

    def begin(self) -> object:
        return handlers.call(self.step, self.command)


class _Execution:
    """Runs the operations of one command, from its stored position. `plans` are given if they have been stored."""

    def __init__(self, step: Step, bulk: BulkCommand, plans: list[WorkPlan] | None = None) -> None:
        self._step, self._bulk = step, bulk
        self._operations = [_operation_type(part)(part, bulk, lambda: self._step) for part in _parts_of(bulk.command)]
        self._is_planned = self._are_plans_stored = plans is not None
        if plans is not None:
            for operation, plan in zip(self._operations, plans, strict=True):
                operation.plan = plan
        self._work = self._run()
        bulk.execution = self
        self._note_subjects()

    @property
    def has_changed_anything(self) -> bool:
        return bool(self._bulk.operation or self._bulk.stage)

    def advance(self, step: Step, *, bounded: bool) -> bool:
        """Work until the command has ended, and return True, or until one step's share is done."""
        self._step, step.actor = step, self._bulk.actor
        is_spent = step.new_budget()
        while next(self._work, _ENDED) is not _ENDED:
            if bounded and is_spent():
                return False
        return True

    def save(self) -> None:
        """Store what the next scheduler needs to continue from here, and the results so far."""
        tx, bulk = self._step.unflushed_tx, self._bulk
        if self._is_planned and not self._are_plans_stored:
            plans = [operation.plan for operation in self._operations]
            bulk_commands.put_plans(tx, bulk.id, msgspec.msgpack.encode(plans))
            self._are_plans_stored = True
        if bulk.results:
            bulk.chunk += 1
            bulk_commands.add_chunk(tx, bulk.id, bulk.chunk, msgspec.msgpack.encode(bulk.results))
            bulk.results.clear()
        bulk_commands.set_position(tx, bulk.id, Position(*(getattr(bulk, name) for name in Position._fields)))

    def _run(self) -> Iterator[None]:
        """Yield wherever a step may end. The position is up to date at each of those points."""
        bulk = self._bulk
        if not self._is_planned:
            for operation in self._operations:
                operation.plan = yield from operation.prepare()
            plans = [operation.plan for operation in self._operations]
            bulk.total = sum(1 + len(plan.items) + plan.finish_size for plan in plans)
            self._is_planned = True
            self._note_subjects()
        while bulk.operation < len(self._operations):
            operation = self._operations[bulk.operation]
            while bulk.stage <= len(operation.plan.items):
                yield
                self._run_stage(operation, bulk.stage)
                bulk.stage += 1
                bulk.done += 1
            for progress in operation.finish():
                bulk.done += progress
                yield
            apply_effects(self._step)
            bulk.operation, bulk.stage = bulk.operation + 1, 0

    def _run_stage(self, operation: Operation[Any], stage: int) -> None:
        self._step.add_work(statements=1)
        if stage:
            operation.apply(stage - 1, operation.plan.items[stage - 1])
            return
        result = operation.begin()
        operation.add_result(result)
        operation.audit(result)

    def _note_subjects(self) -> None:
        for operation in self._operations:
            subjects = operation.subjects() | set(operation.plan.dag_ids)
            self._bulk.subjects |= subjects
            if operation.holds_dags:
                self._bulk.held_dags.update(subject for subject in subjects if isinstance(subject, str))


def _end(step: Step, bulk: BulkCommand, reply: Reply) -> None:
    bulk_commands.finish(step.unflushed_tx, bulk.id, msgspec.msgpack.encode(reply))
    step.state.bulk.remove(bulk)
    for dag_id in sorted(bulk.held_dags & step.state.dags.keys()):
        step.recheck_depends_on_past(dag_id)
        step.mark_dirty(dag_id)
    apply_effects(step)


def _parts_of(command: object) -> Sequence[object]:
    return command.commands if isinstance(command, commands.Batch) else [command]


def _operation_type(command: object) -> type[Operation[Any]]:
    return _OPERATIONS.get(type(command), _PlainCommand)


def _reply_from(command: commands.Command, results: _Results) -> Reply:
    parts = _parts_of(command)
    values: list[list[Raw]] = [[] for _ in parts]
    for index, value in results:
        values[index].append(value)
    replies = [Reply.of(_operation_type(part).merge_results(own)) for part, own in zip(parts, values, strict=True)]
    return Reply.of(replies) if isinstance(command, commands.Batch) else replies[0]
