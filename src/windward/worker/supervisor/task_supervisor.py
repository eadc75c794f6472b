"""Supervise launches, each from the start of its runner to the report of how it ended."""

import asyncio
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from windward.model.errors import WindwardError
from windward.model.ids import MAX_ID_LENGTH
from windward.model.reasons import Failure
from windward.model.spec import Policy
from windward.model.waits import QuestionWait, TriggerWait
from windward.protocol import reports
from windward.protocol.jobs import CALLBACK_TIMEOUT, LaunchJob, RunCallback, RunTask, SetTimeout
from windward.protocol.reports import CallbacksDone, Finished, Interrupted, NotStarted, Outcome, Report, Suspended
from windward.protocol.task_api import Reply
from windward.worker.supervisor.process import FromRunner, ProcessOutput, RunnerProcess
from windward.worker.supervisor.supervisor import Supervisor, import_limit_name

#: The runner raises a timeout inside the task first, where callbacks can see it. The supervisor waits this much longer.
TIMEOUT_GRACE = 2.0
#: A callback that cannot start is given up after this many more tries.
MAX_FALSE_STARTS = 5

_NOT_FAILED = (Outcome.SUCCESS, Outcome.SKIPPED)


class TaskSupervisor:
    """Runs one launch of a task or a callback: it writes the log, enforces the timeouts and sends the reports."""

    def __init__(self, supervisor: Supervisor, job: LaunchJob) -> None:
        self._supervisor, self._link, self._job = supervisor, supervisor.link, job
        self._grace = supervisor.settings.core.killed_task_cleanup_time
        self._timeout_policy: Policy | None = None
        self._process: RunnerProcess | None = None
        self._started = self._succeeded = self._timed_out = False
        self._only_callbacks_remain = isinstance(job, RunCallback)
        self._interruption: Interrupted | None = None

    @property
    def is_stopped(self) -> bool:
        return self._interruption is not None

    def stop(self, why: str, grace: float | None = None, *, planned: bool = True) -> None:
        """Terminate the launch, and report it as interrupted. SIGKILL follows after `grace` seconds."""
        self._interruption = self._interruption or Interrupted(self._job.id, why, planned)
        if self._process:
            self._process.terminate(grace or self._grace)

    async def run(self) -> None:
        """Run the launch, and return when the server has acknowledged its last report."""
        report = self._interruption or await self._run_process()
        if isinstance(self._job, RunCallback):
            report = await self._retry_if_not_started(self._job, report)
        await self._send_and_wait(report)

    async def _retry_if_not_started(self, job: RunCallback, report: Report) -> Report:
        """Report a callback that could not start as interrupted, so that it stays pending."""
        key = job.run.dag_id, job.run.run_id, job.task.task_id, job.task.map_index, job.event, job.of_dag
        count = self._supervisor.false_starts.pop(key, 0)
        if not isinstance(report, NotStarted) or count == MAX_FALSE_STARTS:
            return report
        self._supervisor.false_starts[key] = count + 1
        # This gives a deploy time to finish, or a new parse time to show that the file is broken.
        await asyncio.sleep(0.25 * 2**count)
        return Interrupted(job.id, str(report.failure))

    async def _send_and_wait(self, report: Report) -> Reply:
        await self._supervisor.logs.stored(self._job.log)  # A client that follows the log stops when the attempt ends.
        return await self._link.ask(report)

    async def _run_process(self) -> Report:
        """Start the runner, supervise it until it ends, and return the launch's last report."""
        try:
            log = self._supervisor.logs.open(self._job.log)
        except OSError as error:
            return NotStarted(self._job.id, Failure("NoLog", f"its log cannot be written: {error}"))
        output = self._supervisor.new_output(log, self._job.run.secrets)
        if isinstance(self._job, RunTask) and self._job.resume:
            output.masker.add(self._job.resume.secrets)
        try:
            async with self._supervisor.runner(self._job, self._job.code.libraries, output) as self._process:
                if self._interruption:
                    self._process.terminate(self._grace)
                self._set_timeout(timedelta(seconds=self._supervisor.settings.core.dagbag_import_timeout))
                return await self._handle_reports(self._process, output)
        except (OSError, WindwardError) as error:
            output.write_line(f"No process could be started: {error}")
            return NotStarted(self._job.id, Failure("NoProcess", f"no process could be started: {error}"))
        finally:
            self._process = None
            output.close()

    async def _handle_reports(self, process: RunnerProcess, output: ProcessOutput) -> Report:
        """Pass the runner's progress on to the server, and return its last report."""
        while message := await self._supervisor.next_report(process, output):
            report = _masked(message, output)
            if isinstance(report, Finished | NotStarted) and await self._is_caused_by_stop(process, report):
                break
            match report:
                case SetTimeout(timeout, policy):
                    self._set_timeout(timeout)
                    self._timeout_policy = policy
                case reports.Started():
                    await self._allow_user_code(process, replace(report, at=datetime.now(UTC)))
                case reports.SensorSleeping(interval=None):
                    await self._allow_user_code(process, report)
                case reports.Rendered() | reports.SensorSleeping():
                    self._link.tell(report)
                case Suspended():
                    output.write_line(f"Waiting without a process, as {report.state}.")
                    return report
                case Finished(runs_callbacks=True):
                    await self._commit_before_callbacks(process, report)
                case Finished() if report.outcome in _NOT_FAILED:
                    return report
                case CallbacksDone() if self._succeeded:
                    return report
                case Finished() | NotStarted() | CallbacksDone():
                    await process.kill_tree()  # A retry must find nothing of this attempt still running.
                    return report
        await process.kill_tree()
        process.drain_output()
        return self._report_without_result(process, output)

    async def _allow_user_code(self, process: RunnerProcess, report: reports.Started | reports.SensorSleeping) -> None:
        """Let the runner go on once its report cannot be lost, so that repeating what follows uses a retry."""
        if not self._interruption and (await self._link.ask(report)).error is not None:
            self.stop("its lease has ended")
        self._started = True
        await process.send(Reply(error=f"Stopped: {self._interruption.why}.") if self._interruption else Reply())

    async def _is_caused_by_stop(self, process: RunnerProcess, result: Finished | NotStarted) -> bool:
        """Return whether a result shows only that the runner was stopped, and so must be ignored."""
        if isinstance(result, Finished) and result.outcome in _NOT_FAILED:
            if process.was_told_to_stop and self._timed_out:
                return True  # The task has ignored its timeout.
            if not result.ended_early:
                return False
        if process.was_told_to_stop and self._interruption:
            return True
        return isinstance(result, Finished) and await process.has_lost_fork_server()

    async def _commit_before_callbacks(self, process: RunnerProcess, result: Finished) -> None:
        """Commit the result, and send the runner the task's new state so that it runs the right callbacks."""
        self._set_timeout(None)
        process.drain_output()
        reply = await self._send_and_wait(result)
        self._only_callbacks_remain, self._succeeded = True, result.outcome in _NOT_FAILED
        self._set_timeout(CALLBACK_TIMEOUT)
        await process.send(reply)

    def _report_without_result(self, process: RunnerProcess, output: ProcessOutput) -> Report:
        """Return the report for a runner that was stopped, timed out or crashed."""
        launch = self._job.id
        if self._interruption or process.status is None:
            report = self._interruption or Interrupted(launch, "its fork server died")
            output.write_line(f"Stopped: {report.why}.")
            return report
        if not self._started and self._supervisor.skip_fatal_policies(process, output, timed_out=self._timed_out):
            return Interrupted(launch, f"the cluster policies in {process.importing_policies} did not load")
        if self._timed_out:
            limit = "execution_timeout" if self._started else import_limit_name(self._timeout_policy)
            if self._only_callbacks_remain:
                limit = "the limit for callbacks"
            failure = output.failure_with_stack("AirflowTaskTimeout", f"it was still running after {limit}")
        else:
            failure = output.failure_from_exit(process.status)
        output.write_line(str(failure))
        if self._only_callbacks_remain:
            return CallbacksDone(launch, failure)
        if self._started:
            return Finished(launch=launch, outcome=Outcome.FAILED, failure=failure)
        return NotStarted(launch, failure)

    def _set_timeout(self, timeout: timedelta | None) -> None:
        assert self._process
        seconds = None if timeout is None else max(timeout.total_seconds(), 0) + TIMEOUT_GRACE
        self._process.set_timeout(seconds, self._on_timeout)

    def _on_timeout(self) -> None:
        self._timed_out = True
        if self._process:
            self._process.terminate(self._grace)


def _masked(report: FromRunner, output: ProcessOutput) -> FromRunner:
    """Return the report with secrets masked in all texts that users will see."""
    if isinstance(report, Finished | NotStarted | CallbacksDone) and report.failure:
        report = replace(report, failure=output.masked(report.failure))
    if isinstance(report, Finished) and report.loop_decision:
        reason = output.masked_text(report.loop_decision.reason, reports.MAX_IN_REASON, reports.MAX_FIELD_SENT)
        report = replace(report, loop_decision=replace(report.loop_decision, reason=reason))
    match report:
        case Finished(label=label, skip_message=message) if label or message:
            message = output.masked_text(message, reports.MAX_IN_REASON, reports.MAX_FIELD_SENT)
            return replace(report, label=label and output.masked_text(label, MAX_ID_LENGTH), skip_message=message)
        case reports.Rendered(launch, content):
            return reports.Rendered(launch, output.masked_rendering(content))
        case Suspended(awaited=QuestionWait() as wait):
            texts = {name: output.masked_text(getattr(wait, name), 1 << 16) for name in ("subject", "body")}
            return replace(report, awaited=replace(wait, **texts))
        case Suspended(awaited=TriggerWait() as wait):
            about = output.masked_text(wait.about, reports.MAX_IN_REASON, reports.MAX_FIELD_SENT)
            return replace(report, awaited=TriggerWait(wait.classpath, about))
    return report
