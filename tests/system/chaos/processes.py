"""A simulated runner and its supervisor, which send the reports of one launch."""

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
        self._world, self._rng, self._leased, self._serial = world, world.rng, leased, 0
        self._reports = self._work() if isinstance(job, RunTask) else self._call_back()
        self._envelope = self._stop = None
        world.ledger.record_start(self)

    def stop(self, why):
        """Ask the process to stop. That takes a while, so it may finish first."""
        self._stop = self._stop or Interrupted(self.job.id, why, planned=True)

    def kill(self):
        """Kill the process and its supervisor. Reports that were already sent can still arrive."""
        self.is_alive, self.is_over = False, True

    def advance(self):
        """Send the next report, or resend the last one if it has had no reply."""
        if self._envelope and not self._envelope.reply:
            self._world.network.resend(self._envelope)
            return
        if self.is_alive and self._stop and self._rng.chance(0.5):
            self._reports = self._end_with(self._stop)
        elif self.is_alive and self._world.has_fault(0.02):
            self._reports = self._end_with(Interrupted(self.job.id, "its fork server died"))
        try:
            self._send(next(self._reports))
        except StopIteration:
            self.is_over = True

    def _send(self, report):
        message = report
        if self._leased:
            self._serial += 1
            content = {"progress": [report]} if isinstance(report, Progress) else {"request": report}
            message = TaskMessage(launch=self.job.id, serial=self._serial, holder=self.node, **content)
        self._envelope = self._world.network.send(
            message, lambda reply: self._world.ledger.record_reply(self, report, reply)
        )

    def _end_with(self, report):
        self.is_alive = False
        yield report

    def _call_back(self):
        self._world.ledger.record_callback(self.job, self.job.event, self.job.of_dag)
        yield from self._end_with(CallbacksDone(self.job.id))

    def _work(self):
        job, rng = self.job, self._rng
        graph = self._world.ledger.graph_of(job)
        spec = next(spec for spec in graph.tasks if spec.task_id == job.task.task_id)
        if self._world.has_fault(0.03):
            yield from self._end_with(NotStarted(job.id, _FAILURE))
            return
        yield Started(launch=job.id)
        if spec.is_poke_sensor:
            yield SensorSleeping(job.id, timedelta(minutes=1))
            yield SensorSleeping(job.id, None)
        if rng.chance(0.2):
            yield PushXCom(launch=job.id, key="early", value=f'"{job.id}"'.encode())
        if rng.chance(0.1):
            yield from self._end_with(self._suspension())
            return
        result = self._result(spec, graph)
        self._world.ledger.record_result(self, result)
        if result.runs_callbacks:
            yield result
            if (reply := self._envelope.reply).error is None and (state := reply.unwrap(TaskState | None)):
                self._world.ledger.record_callback(job, CALLBACK_FOR_STATE[state], False)
        yield from self._end_with(CallbacksDone(job.id) if result.runs_callbacks else result)

    def _suspension(self):
        soon = self._world.now + timedelta(minutes=5)
        awaited, state = self._rng.choice(
            [(TimeWait(soon), TaskState.UP_FOR_RESCHEDULE), (TriggerWait("a.Trigger"), TaskState.DEFERRED)]
        )
        timeout_at, holds_slots = soon if self._rng.chance(0.3) else None, self._rng.chance(0.3)
        return Suspended(
            launch=self.job.id,
            awaited=awaited,
            state=state,
            resume_state=b"",
            timeout_at=timeout_at,
            holds_slots=holds_slots,
        )

    def _result(self, spec, graph):
        rng, launch = self._rng, self.job.id
        # A process that crashes leaves its callbacks to another process.
        outcome, runs_callbacks = rng.choice(_OUTCOMES), bool(spec.callbacks) and rng.chance(0.8)
        if outcome is not Outcome.SUCCESS:
            return Finished(
                launch=launch,
                outcome=outcome,
                failure=_FAILURE if "fail" in outcome else None,
                runs_callbacks=runs_callbacks,
            )
        children = [other.task_id for other in graph.tasks if spec.task_id in other.upstream and not other.is_teardown]
        return Finished(
            launch=launch,
            outcome=outcome,
            xcoms={"return_value": f'"{launch}"'.encode()},
            events=[EmittedEvent(asset, f'{{"by": "{launch}"}}'.encode()) for asset in spec.outlets],
            skip=[child for child in children if rng.chance(0.08)],
            result_length=rng.choice([0, 1, 2, 2, 3]),
            runs_callbacks=runs_callbacks,
        )
