"""A simulated runner and its supervisor, which send the reports of one launch."""

from datetime import timedelta

from windward.model.loops import Position
from windward.model.reasons import Failure
from windward.model.states import CALLBACK_FOR_STATE, TaskState
from windward.model.waits import ExternalTaskWait, TimeWait, TriggerWait
from windward.protocol.commands import TriggerDagRun
from windward.protocol.jobs import RunTask
from windward.protocol.reports import (
    CallbacksDone,
    EmittedEvent,
    Finished,
    GateDecision,
    Interrupted,
    NotStarted,
    Outcome,
    SensorSleeping,
    Started,
    Suspended,
)
from windward.protocol.task_api import PushXCom
from windward.protocol.worker_api import Progress, TaskMessage

from system.chaos.invariants import require
from system.chaos.network import Envelope
from system.chaos.random_dags import GATE, MAX_ITERATIONS

_OUTCOMES = [Outcome.SUCCESS] * 14 + [Outcome.FAILED] * 4 + [Outcome.SKIPPED, Outcome.FAILED_FOR_GOOD]
_FAILURE = Failure("ValueError", "on purpose")


class Process:
    def __init__(self, world, job, worker):
        self.job, self.worker, self.is_alive = job, worker, True
        #: Whether it was stopped or killed before its last report was safe.
        self.is_lost = False
        #: Whether it is a sensor between two pokes, and whether it is one that has finished poking.
        self.is_asleep = self.has_woken = False
        self._world, self._rng, self._serial = world, world.rng, 0
        self._has_begun = self._is_suspended = self._has_asked_to_run = False
        #: Yields each report that the runner waits for, and None after any other step.
        self._steps = self._work() if isinstance(job, RunTask) else self._call_back()
        #: The progress that has not been sent, and the report that the runner waits for until that is sent.
        self._progress, self._request = [], None
        #: The last message, and whether the runner waits for it.
        self._envelope, self._is_waiting = None, False
        self._stop = self._sleep_envelope = None
        world.ledger.record_start(self)

    @property
    def has_used_a_try(self):
        """Whether it has run code that must not be repeated for free."""
        return self._has_begun and not self.is_asleep and not self._is_suspended

    @property
    def may_cost_a_try(self):
        """Whether a server must assume that its code was running. Without a journal, it knows only what has arrived."""
        if self._has_asked_to_run:
            return True
        if self.is_asleep:
            reply = self._sleep_envelope and self._sleep_envelope.reply
            return not (self.worker.is_local or (reply and reply.error is None))
        return self._has_begun

    @property
    def has_unsent_progress(self):
        return bool(self._progress)

    def stop(self, why):
        """Ask the process to stop. That takes a while, so it may finish first."""
        self._stop = self._stop or Interrupted(self.job.id, why, planned=True)

    def kill_runner(self):
        if self.is_alive:
            self._interrupt(Interrupted(self.job.id, "its fork server died"))

    def kill(self):
        """Kill the runner and its supervisor."""
        self.is_alive, self.is_lost = False, True

    def advance(self):
        """Let the runner take its next step, or the supervisor send a message. Progress does not hold up the runner."""
        if self._is_sending():
            if self._is_waiting or self._request or self._rng.chance(0.3):
                self.worker.send(self._envelope)
                return
        elif self._request or (self._progress and self._rng.chance(0.4)):
            self._flush()
            return
        if self.is_alive and self._stop and self._rng.chance(0.5):
            self._interrupt(self._stop)
        elif self._world.has_fault(0.01):
            self.kill_runner()
        try:
            self._request, self._is_waiting = next(self._steps), False
        except StopIteration:
            self.worker.processes.remove(self)
            if self.worker.is_local:
                self.worker.journals.pop(self.job.id, None)
        if self._request and not self._is_sending():
            self._flush()

    def _is_sending(self):
        envelope = self._envelope
        if not envelope or envelope.reply:
            return False
        return not envelope.is_stored or getattr(envelope.message.request, "runs_callbacks", False)

    def _flush(self):
        progress, request = self._progress, self._request
        self._progress, self._request, self._is_waiting = [], None, request is not None
        if isinstance(request, Progress):
            progress, request = [*progress, request], None
        self._serial += 1
        self._envelope = Envelope(
            TaskMessage(
                launch=self.job.id, serial=self._serial, holder=self.worker.name, progress=progress, request=request
            ),
            lambda reply: self._world.ledger.record_reply(self, request, reply),
            is_durable=not isinstance(request, PushXCom | TriggerDagRun),
        )
        if self.is_asleep and progress:
            self._sleep_envelope = self._envelope
        self.worker.send(self._envelope)

    def _tell(self, report):
        if self.worker.is_local:
            self.worker.journals.setdefault(self.job.id, []).append(report)
        self._progress.append(report)

    def _ask_to_run(self, report):
        """Record that user code follows, in the journal or else by a commit. Return whether it may run."""
        if self._stop:
            return False
        if self.worker.is_local:
            self._tell(report)
            return True
        self._has_asked_to_run = True
        yield report
        if self._envelope.reply.error is not None:
            self.stop("its lease has ended")
        self._has_asked_to_run = bool(self._stop)
        return not self._stop

    def _interrupt(self, report):
        self.kill()
        self._steps = iter([report])

    def _end_with(self, report):
        self.is_alive = False
        self.is_lost = isinstance(report, Interrupted | NotStarted)
        yield report

    def _call_back(self):
        self._world.ledger.record_callback(self.job, self.job.event, self.job.of_dag)
        yield from self._end_with(CallbacksDone(self.job.id))

    def _work(self):
        job, rng = self.job, self._rng
        graph = self._world.ledger.graph_of(job)
        spec = next(spec for spec in graph.tasks if spec.task_id == job.task.task_id)
        if self._world.has_fault(0.03):
            yield from self._end_with(NotStarted(job.id, Failure("NoProcess", "on purpose")))
            return
        if not (yield from self._ask_to_run(Started(launch=job.id, at=self._world.now))):
            yield from self._end_with(self._stop)
            return
        self._world.ledger.tries.record_body(self)
        self._has_begun = True
        yield None
        if spec.is_poke_sensor:
            self.is_asleep = True
            self._tell(SensorSleeping(job.id, timedelta(minutes=1)))
            while rng.chance(0.8):
                yield None
            if not (yield from self._ask_to_run(SensorSleeping(job.id, None))):
                yield from self._end_with(self._stop)
                return
            self.is_asleep, self.has_woken = False, True
            yield None
        if rng.chance(0.2):
            yield PushXCom(launch=job.id, key="early", value=f'"{job.id}"'.encode())
        if spec.subdag:
            outcome = yield from self._run_subdag(spec.subdag)
        else:
            outcome = None if rng.chance(0.1) else rng.choice(_OUTCOMES)
        if not outcome:
            self._is_suspended = True
            yield from self._end_with(self._wait_for_subdag(spec.subdag) if spec.subdag else self._suspension())
            return
        result = self._result(spec, graph, outcome)
        self._world.ledger.record_result(self, result)
        if result.runs_callbacks:
            yield result
            if (reply := self._envelope.reply).error is None and (state := reply.unwrap(TaskState | None)):
                self._world.ledger.record_callback(job, CALLBACK_FOR_STATE[state], False)
        yield from self._end_with(CallbacksDone(job.id) if result.runs_callbacks else result)

    def _run_subdag(self, dag_id):
        """Start the SubDAG as SubDagOperator does. Return the task's outcome, or None if it must wait."""
        if not self.job.resume:
            yield TriggerDagRun(dag_id=dag_id, as_subdag=True, launch=self.job.id)
            if self._envelope.reply.error is not None:
                return Outcome.FAILED
        stored = self._world.stored
        run = stored.run_on(dag_id, f"{self.job.run.logical_date:%F %T.%f}")
        require(run, "a SubDAG that was started has a run", self.job.id)
        return {"success": Outcome.SUCCESS, "failed": Outcome.FAILED}.get(run.state)

    def _wait_for_subdag(self, dag_id):
        dates = (self.job.run.logical_date,)
        awaited = ExternalTaskWait(dag_id=dag_id, logical_dates=dates, allowed=("success",), failed=("failed",))
        return Suspended(launch=self.job.id, awaited=awaited, state=TaskState.UP_FOR_RESCHEDULE, resume_state=b"")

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

    def _result(self, spec, graph, outcome):
        rng, launch = self._rng, self.job.id
        # A process that crashes leaves its callbacks to another process.
        runs_callbacks = bool(spec.callbacks) and rng.chance(0.8)
        if outcome is not Outcome.SUCCESS:
            return Finished(
                launch=launch,
                outcome=outcome,
                failure=_FAILURE if "fail" in outcome else None,
                runs_callbacks=runs_callbacks,
            )
        if spec.task_id == GATE:
            is_last = Position.of(self.job.task.map_index).iteration >= MAX_ITERATIONS
            return Finished(launch=launch, outcome=outcome, loop_decision=GateDecision(is_last or rng.chance(0.3)))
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
