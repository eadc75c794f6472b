"""Sees one launch through, from its start to the report that says how it ended."""

import asyncio
from collections.abc import Coroutine
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from windward.model.errors import WindwardError
from windward.model.ids import MAX_ID_LENGTH
from windward.model.reasons import Failure
from windward.model.waits import InputWait, TriggerWait
from windward.protocol.jobs import CALLBACK_TIMEOUT, LaunchJob, RunCallback, RunTask, SetTimeout, Stop
from windward.protocol.reports import (
    MAX_FIELD_SENT,
    MAX_IN_REASON,
    CallbacksDone,
    Finished,
    Interrupted,
    NotStarted,
    Outcome,
    Rendered,
    Report,
    SensorSleeping,
    Started,
    Suspended,
)
from windward.protocol.task_api import Reply
from windward.worker.supervisor.process import ProcessOutput, RunnerProcess
from windward.worker.supervisor.supervisor import Supervisor

#: The runner raises the timeout inside the task first, where callbacks can see it. This is its head start.
TIMEOUT_GRACE = 2.0
#: A callback that cannot start is given up after this many more tries.
MAX_FALSE_STARTS = 5
#: At a stop, tasks get this long to finish, and then this long to clean up. Service managers allow about 10 s.
FINISH_SECONDS = 3
CLEAN_UP_SECONDS = 5


class TaskSupervisor:
    def __init__(self, supervisor: Supervisor, job: LaunchJob) -> None:
        self._supervisor, self._link, self._job = supervisor, supervisor.link, job
        self._grace = supervisor.settings.core.killed_task_cleanup_time
        self._process: RunnerProcess | None = None
        self._started = self._succeeded = False
        #: From here on only callbacks remain.
        self._settled = isinstance(job, RunCallback)
        self._interruption: Interrupted | None = None
        self._overran: timedelta | None = None

    @property
    def is_stopped(self) -> bool:
        return self._interruption is not None

    def stop(self, why: str, grace: float | None = None, *, planned: bool = True) -> None:
        self._interruption = self._interruption or Interrupted(self._job.id, why, planned)
        if self._process:
            self._process.terminate(grace or self._grace)

    async def run(self) -> None:
        """Returns when the last report has been acknowledged."""
        report = await self._last_report()
        if isinstance(self._job, RunCallback):
            report = await self._kept_owed(self._job, report)
        await self._report(report)

    async def _kept_owed(self, job: RunCallback, report: Report) -> Report:
        """The pause gives a deploy time to finish, or a new load time to show that the file is broken."""
        callback = job.run.dag_id, job.run.run_id, job.task.task_id, job.task.map_index, job.event, job.of_dag
        count = self._supervisor.false_starts.pop(callback, 0)
        if not isinstance(report, NotStarted) or count == MAX_FALSE_STARTS:
            return report
        self._supervisor.false_starts[callback] = count + 1
        await asyncio.sleep(0.25 * 2**count)
        return Interrupted(job.id, str(report.failure))

    async def _report(self, report: Report) -> Reply:
        await self._supervisor.logs.stored(self._job.log)  # Whoever follows the log stops when the attempt ends.
        return await self._link.ask(report)

    async def _last_report(self) -> Report:
        if self._interruption:
            return self._interruption
        settings = self._supervisor.settings
        try:
            log = self._supervisor.logs.open(self._job.log)
        except OSError as error:
            return NotStarted(self._job.id, Failure("NoLog", f"its log cannot be written: {error}"))
        output = self._supervisor.output_to(log, self._job.run.secrets)
        if isinstance(self._job, RunTask) and self._job.resume:
            output.masker.add(self._job.resume.secrets)
        try:
            async with self._supervisor.started(self._job, self._job.code.libraries, output) as self._process:
                if self._interruption:
                    self._process.terminate(self._grace)
                self._allow(timedelta(seconds=settings.core.dagbag_import_timeout))
                return await self._follow(self._process, output)
        except (OSError, WindwardError) as error:
            output.say(f"No process could be started: {error}")
            return NotStarted(self._job.id, Failure("NoProcess", f"no process could be started: {error}"))
        finally:
            self._process = None
            output.close()

    async def _follow(self, process: RunnerProcess, output: ProcessOutput) -> Report:
        while news := await self._supervisor.next_news(process, output):
            if isinstance(news, Finished | NotStarted | CallbacksDone) and news.failure:
                news = msgspec.structs.replace(news, failure=output.masked(news.failure))
            if isinstance(news, Finished) and news.label:
                news = msgspec.structs.replace(news, label=output.shown(news.label, MAX_ID_LENGTH))
            if isinstance(news, Finished) and news.skip_message:
                news = msgspec.structs.replace(
                    news, skip_message=output.shown(news.skip_message, MAX_IN_REASON, MAX_FIELD_SENT)
                )
            if isinstance(news, Finished | NotStarted) and await self._comes_of_a_stop(process, news):
                break
            match news:
                case SetTimeout(timeout):
                    self._allow(timeout)
                case Started():
                    self._started = True
                    self._link.tell(msgspec.structs.replace(news, at=datetime.now(UTC)))
                case Rendered(launch, content):
                    self._link.tell(Rendered(launch, output.masked_rendering(content)))
                case SensorSleeping():
                    self._link.tell(news)
                case Suspended():
                    if isinstance(asking := news.awaited, InputWait):
                        texts = {name: output.shown(getattr(asking, name), 1 << 16) for name in ("subject", "body")}
                        news = msgspec.structs.replace(news, awaited=msgspec.structs.replace(asking, **texts))
                    elif isinstance(trigger := news.awaited, TriggerWait):
                        about = output.shown(trigger.about, MAX_IN_REASON, MAX_FIELD_SENT)
                        news = msgspec.structs.replace(news, awaited=TriggerWait(trigger.classpath, about))
                    output.say(f"Waiting without a process, as {news.state}.")
                    return news
                case Finished(runs_callbacks=True):
                    await self._hand_over(process, news)
                case Finished(outcome=Outcome.SUCCESS | Outcome.SKIPPED):
                    return news
                case CallbacksDone() if self._succeeded:
                    return news
                case Finished() | NotStarted() | CallbacksDone():
                    await process.eradicate()  # A retry must find nothing of this attempt still running.
                    return news
        await process.eradicate()
        process.drain_output()
        return self._explain_silence(process, output)

    async def _comes_of_a_stop(self, process: RunnerProcess, result: Finished | NotStarted) -> bool:
        """Tell whether a result says only that the process was stopped, and so is not the task's own."""
        is_success = isinstance(result, Finished) and result.outcome in (Outcome.SUCCESS, Outcome.SKIPPED)
        if process.was_told_to_stop and self._overran is not None and is_success:
            return True  # It has ignored its timeout.
        if isinstance(result, Finished) and is_success and not result.ended_early:
            return False
        if process.was_told_to_stop and self._interruption:
            return True
        return isinstance(result, Finished) and await process.has_lost_its_parent()

    async def _hand_over(self, process: RunnerProcess, result: Finished) -> None:
        """Commit the result, and let the process run the callbacks for the state that it led to."""
        self._allow(None)
        process.drain_output()
        verdict = await self._report(result)
        self._settled, self._succeeded = True, result.outcome in (Outcome.SUCCESS, Outcome.SKIPPED)
        self._allow(CALLBACK_TIMEOUT)
        await process.send(verdict)

    def _explain_silence(self, process: RunnerProcess, output: ProcessOutput) -> Report:
        launch = self._job.id
        if self._interruption or process.status is None:
            report = self._interruption or Interrupted(launch, "its parent process died")
            output.say(f"Stopped: {report.why}.")
            return report
        if self._overran is None:
            failure = output.death(process.status)
        else:
            limit = (
                "the limit for callbacks"
                if self._settled
                else "execution_timeout"
                if self._started
                else "[core] dagbag_import_timeout"
            )
            failure = output.post_mortem("AirflowTaskTimeout", f"it was still running after {limit}")
        output.say(str(failure))
        if self._settled:
            return CallbacksDone(launch, failure)
        return (
            Finished(launch=launch, outcome=Outcome.FAILED, failure=failure)
            if self._started
            else NotStarted(launch, failure)
        )

    def _allow(self, time: timedelta | None) -> None:
        assert self._process
        seconds = None if time is None else max(time.total_seconds(), 0) + TIMEOUT_GRACE
        self._process.set_timeout(seconds, lambda: self._overrun(time))

    def _overrun(self, time: timedelta | None) -> None:
        self._overran = time
        if self._process:
            self._process.terminate(self._grace)


class RunningTasks:
    """The launches that one process sees through."""

    def __init__(self, group: asyncio.TaskGroup) -> None:
        self._group = group
        self._watches: dict[str, tuple[TaskSupervisor, asyncio.Task[None]]] = {}

    def stop(self, order: Stop) -> None:
        if order.launch in self._watches:
            self._watches[order.launch][0].stop(order.why)

    async def shut_down(self, why: str = "the server was stopped", *, planned: bool = True) -> None:
        """Return when every launch has made its last report."""
        if tasks := [task for _, task in self._watches.values()]:
            await asyncio.wait(tasks, timeout=FINISH_SECONDS)
            for watch, _ in list(self._watches.values()):
                watch.stop(why, CLEAN_UP_SECONDS, planned=planned)
            await asyncio.wait(tasks)

    def _begin(self, launch: str, watch: TaskSupervisor, run: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._group.create_task(run)
        self._watches[launch] = watch, task
        task.add_done_callback(lambda _: self._watches.pop(launch))
        return task
