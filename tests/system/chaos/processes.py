"""A launch's process and its supervisor: what they do, and what they report of it."""

from datetime import timedelta

from windward.model.reasons import Failure
from windward.model.states import CALLBACK_FOR_STATE, TaskState
from windward.model.waits import TimeWait, TriggerWait
from windward.protocol.jobs import RunTask
from windward.protocol.reports import (
    CallbacksDone,
    EmittedEvent,
    Finished,
    Interrupted,
    NotStarted,
    Outcome,
    SensorSleeping,
    Started,
    Suspended,
)
from windward.protocol.task_api import PushXCom
from windward.protocol.worker_api import Progress, TaskMessage

_OUTCOMES = [Outcome.SUCCESS] * 14 + [Outcome.FAILED] * 4 + [Outcome.SKIPPED, Outcome.FAILED_FOR_GOOD]
_FAILURE = Failure("ValueError", "on purpose")


class Process:
    def __init__(self, world, job, node, *, leased):
        self.job, self.node, self.is_alive, self.is_over = job, node, True, False
        self._world, self._dice, self._leased, self._serial = world, world.dice, leased, 0
        self._life = self._work() if isinstance(job, RunTask) else self._call_back()
        self._letter = self._stop = None
        world.ledger.began(self)

    def stop(self, why):
        """It takes a while to die, and may finish first."""
        self._stop = self._stop or Interrupted(self.job.id, why, planned=True)

    def kill(self):
        """With its supervisor, so nothing more is said. What was sent can still arrive."""
        self.is_alive, self.is_over = False, True

    def go_on(self):
        if self._letter and not self._letter.reply:
            self._world.mail.insist(self._letter)
            return
        if self.is_alive and self._stop and self._dice.chance(0.5):
            self._life = self._end_with(self._stop)
        elif self.is_alive and self._world.unlucky(0.02):
            self._life = self._end_with(Interrupted(self.job.id, "its fork server died"))
        try:
            self._send(next(self._life))
        except StopIteration:
            self.is_over = True

    def _send(self, report):
        message = report
        if self._leased:
            self._serial += 1
            said = {"progress": [report]} if isinstance(report, Progress) else {"request": report}
            message = TaskMessage(launch=self.job.id, serial=self._serial, holder=self.node, **said)
        self._letter = self._world.mail.send(message, lambda reply: self._world.ledger.answered(self, report, reply))

    def _end_with(self, report):
        self.is_alive = False
        yield report

    def _call_back(self):
        self._world.ledger.called_back(self.job, self.job.event, self.job.of_dag)
        yield from self._end_with(CallbacksDone(self.job.id))

    def _work(self):
        job, dice = self.job, self._dice
        graph = self._world.ledger.graph_of(job)
        spec = next(each for each in graph.tasks if each.task_id == job.task.task_id)
        if self._world.unlucky(0.03):
            yield from self._end_with(NotStarted(job.id, _FAILURE))
            return
        yield Started(launch=job.id)
        if spec.is_poke_sensor:
            yield SensorSleeping(job.id, timedelta(minutes=1))
            yield SensorSleeping(job.id, None)
        if dice.chance(0.2):
            yield PushXCom(launch=job.id, key="early", value=f'"{job.id}"'.encode())
        if dice.chance(0.1):
            yield from self._end_with(self._suspension())
            return
        result = self._result(spec, graph)
        self._world.ledger.worked_out(self, result)
        if result.runs_callbacks:
            yield result
            if (reply := self._letter.reply).error is None and (state := reply.unwrap(TaskState | None)):
                self._world.ledger.called_back(job, CALLBACK_FOR_STATE[state], False)
        yield from self._end_with(CallbacksDone(job.id) if result.runs_callbacks else result)

    def _suspension(self):
        soon = self._world.now + timedelta(minutes=5)
        awaited, state = self._dice.choice(
            [(TimeWait(soon), TaskState.UP_FOR_RESCHEDULE), (TriggerWait("a.Trigger"), TaskState.DEFERRED)]
        )
        timeout_at, keeps_place = soon if self._dice.chance(0.3) else None, self._dice.chance(0.3)
        return Suspended(
            launch=self.job.id, awaited=awaited, state=state, notes=b"", timeout_at=timeout_at, keeps_place=keeps_place
        )

    def _result(self, spec, graph):
        dice, launch = self._dice, self.job.id
        # One that crashes leaves its callbacks to another process.
        outcome, lingers = dice.choice(_OUTCOMES), bool(spec.callbacks) and dice.chance(0.8)
        if outcome is not Outcome.SUCCESS:
            return Finished(
                launch=launch, outcome=outcome, failure=_FAILURE if "fail" in outcome else None, runs_callbacks=lingers
            )
        children = [each.task_id for each in graph.tasks if spec.task_id in each.upstream and not each.is_teardown]
        return Finished(
            launch=launch,
            outcome=outcome,
            xcoms={"return_value": f'"{launch}"'.encode()},
            events=[EmittedEvent(asset, f'{{"by": "{launch}"}}'.encode()) for asset in spec.outlets],
            skip=[child for child in children if dice.chance(0.08)],
            result_length=dice.choice([0, 1, 2, 2, 3]),
            runs_callbacks=lingers,
        )
