"""Runs jobs in processes of their own, and stands between them and the server."""

import contextlib
import copy
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, cast

import msgspec

from windward.logs.writer import LogFile, LogFolder
from windward.model.dialects import DialectEvidence
from windward.model.errors import WindwardError
from windward.model.reasons import Failure
from windward.protocol.commands import AdvanceCursor, TriggerDagRun, WriteRequest
from windward.protocol.fork_server import OWNER_VARIABLE
from windward.protocol.jobs import (
    CheckPolicies,
    DetectDialects,
    DetectedDialects,
    EvaluateTimetable,
    EventDecision,
    FilterEvents,
    FilterResult,
    Job,
    LaunchJob,
    ParseFile,
    ParseResult,
    PolicyCheckResult,
    RenderTemplates,
    TimetableResult,
    TryConnection,
)
from windward.protocol.reports import MAX_FIELD_KEPT, ConnectionTestResult, Finished, RenderResult, Report, Suspended
from windward.protocol.task_api import MaskSecrets, MaskText, PushXCom, Query, Reply, SetState, SetVariable
from windward.protocol.wire import Secrets
from windward.secrets.masking import Masker, SharedMasker, secrets_of_connection, secrets_of_environment
from windward.settings import Settings, environment_with_file, runner_environment
from windward.worker.supervisor.fork_servers import ForkServerPool
from windward.worker.supervisor.process import FromRunner, JobResult, ProcessOutput, RunnerProcess

IMPORT_TIMEOUT = "ImportTimeout"
MAX_DETAIL = 500

#: Messages whose values are stored, each with the secrets that it holds.
_Stored = Finished | Suspended | PushXCom | SetState | SetVariable | TriggerDagRun | AdvanceCursor


class ServerLink(Protocol):
    """The way to the server."""

    async def ask(self, message: Query | WriteRequest | Report) -> Reply:
        """Return once the message has been answered, however long the server or its database is away."""

    def tell(self, report: Report) -> None:
        """Send without waiting, in order with everything else."""


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        link: ServerLink | None = None,
        *,
        owner: str,
        masker: SharedMasker | None = None,
        logs: LogFolder | None = None,
        environment: Mapping[str, str] = {},
    ) -> None:
        """`owner` marks every process that it starts, so that they can be found after a crash.

        `environment` is for its runners, where ours does not have the same name.
        """
        self.settings = settings
        self._link, self.logs = link, logs or LogFolder(settings.log_folder)
        self.fork_servers = ForkServerPool(
            {**environment, **runner_environment(settings), OWNER_VARIABLE: owner}, settings.core.dagbag_import_timeout
        )
        #: How often each callback that is still owed has failed to start.
        self.false_starts: dict[object, int] = {}
        more_names = settings.core.sensitive_var_conn_names
        self.masker = masker or SharedMasker(secrets_of_environment(environment_with_file(settings), more_names))

    @property
    def link(self) -> ServerLink:
        assert self._link, "one without a link only lends its parents"
        return self._link

    def with_link(self, link: ServerLink, log_folder: Path | None = None) -> "Supervisor":
        """One with the same warm parents."""
        other = copy.copy(self)
        other._link, other.logs = link, LogFolder(log_folder) if log_folder else self.logs
        return other

    def output_to(
        self, log: LogFile | None, secrets: Iterable[str] = (), within: ProcessOutput | None = None
    ) -> ProcessOutput:
        """Each has a masker of its own, so that one run's secrets do not strike words out of another's log."""
        masker = Masker(secrets, within=within.masker if within else self.masker)
        return ProcessOutput(masker, log, [str(self.settings.dags_folder), str(self.settings.plugins_folder)])

    @contextlib.asynccontextmanager
    async def started(self, job: Job, libraries: Sequence[str], output: ProcessOutput) -> AsyncIterator[RunnerProcess]:
        process = await RunnerProcess.start(
            self.fork_servers, libraries, job.id if isinstance(job, LaunchJob) else "", output.feed
        )
        try:
            await process.send(job)
            yield process
        finally:
            process.close()

    async def next_news(self, process: RunnerProcess, output: ProcessOutput) -> FromRunner | None:
        """Answer the process's questions until it has something to report, or has ended."""
        while True:
            message = await process.receive()
            if isinstance(message, _Stored) and (own := output.masker.own_secrets):
                message = msgspec.structs.replace(message, secrets=Secrets(own))
            if isinstance(message, MaskSecrets):
                output.masker.add(message.secrets)
                if message.everywhere:
                    self.masker.add_recent(message.secrets)
                await process.send(Reply())
            elif isinstance(message, MaskText):
                await process.send(Reply.of(output.masker.mask(message.text)))
            elif isinstance(message, Query | WriteRequest):
                await process.send(await self.link.ask(message))
            else:
                return message

    async def survey(self, paths: list[str]) -> dict[str, DialectEvidence]:
        """Marks are only hints here: a survey that fails gives none, and each file's load shows why."""
        result = await self._inspect(DetectDialects(paths))
        return result.marks if isinstance(result, DetectedDialects) else {}

    async def check_policies(self) -> None:
        """If no runner can tell, each file's load will."""
        if isinstance(result := await self._inspect(CheckPolicies()), PolicyCheckResult) and (error := result.error):
            raise WindwardError(f"The cluster policies do not load. {f'{error.location}: {error}'.removeprefix(': ')}")

    async def load(self, job: ParseFile) -> ParseResult:
        output = self.output_to(None)
        result = await self._inspect(job, output=output)
        # A secret that a file got as it loaded may be in its DAGs' docs or Params for as long as they are in force.
        self.masker.set_source(f"file {job.path}", output.masker.own_secrets)
        return ParseResult(path=job.path, error=result) if isinstance(result, Failure) else cast(ParseResult, result)

    async def evaluate_timetable(self, job: EvaluateTimetable) -> TimetableResult:
        result = await self._inspect(job, job.code.libraries)
        return (
            TimetableResult(question=job, error=result)
            if isinstance(result, Failure)
            else cast(TimetableResult, result)
        )

    async def filter_events(self, job: FilterEvents) -> FilterResult:
        output = self.output_to(None, job.secrets)
        result = await self._inspect(job, job.code.libraries, output)
        if not isinstance(result, FilterResult):
            return FilterResult(question=job, error=cast(Failure, result))
        verdicts = [
            EventDecision(each.event, each.fate, output.shown(each.detail or "", MAX_DETAIL) or None)
            for each in result.verdicts
        ]
        return msgspec.structs.replace(result, verdicts=verdicts)

    async def preview(self, job: RenderTemplates) -> RenderResult:
        output = self.output_to(None, job.launch.run.secrets)
        result = await self._inspect(job, job.launch.code.libraries, output)
        if not isinstance(result, RenderResult):
            return RenderResult(error=cast(Failure, result))
        return RenderResult(output.masked_rendering(result.rendering), result.error)

    async def try_connection(self, job: TryConnection) -> ConnectionTestResult:
        output = self.output_to(
            None, secrets_of_connection(job.connection, self.settings.core.sensitive_var_conn_names)
        )
        result = await self._inspect(job, output=output)
        if not isinstance(result, ConnectionTestResult):
            return ConnectionTestResult(False, str(result))
        return ConnectionTestResult(result.works, output.shown(result.message, MAX_FIELD_KEPT))

    async def _inspect(
        self,
        job: DetectDialects
        | CheckPolicies
        | ParseFile
        | EvaluateTimetable
        | FilterEvents
        | RenderTemplates
        | TryConnection,
        libraries: Sequence[str] = (),
        output: ProcessOutput | None = None,
        *,
        last_try: bool = False,
    ) -> JobResult | Failure:
        output = output or self.output_to(None)
        examines = isinstance(job, FilterEvents)
        limit = self.settings.scheduler.asset_check_timeout if examines else self.settings.core.dagbag_import_timeout
        try:
            async with self.started(job, libraries, output) as process:
                process.set_timeout(limit, lambda: process.terminate(1))
                result = await self.next_news(process, output)
                timed_out = process.was_told_to_stop
                if not isinstance(result, JobResult):
                    await process.eradicate()
        except (OSError, WindwardError) as error:
            return Failure("NoProcess", f"no process could be started to load it: {error}")
        if (
            isinstance(result, PolicyCheckResult | ParseResult | TimetableResult | FilterResult | RenderResult)
            and result.error
        ):
            return msgspec.structs.replace(result, error=output.masked(result.error))
        if isinstance(result, JobResult):
            return result
        if process.status is None and not last_try:  # Its parent died, which says nothing about its file.
            return await self._inspect(job, libraries, output, last_try=True)
        if not timed_out:
            return output.death(process.status)
        if examines:
            fix = "Make it quicker, or raise [scheduler] asset_check_timeout."
            return output.post_mortem("Timeout", f"it was still being examined after {limit:g} s", fix)
        if isinstance(job, RenderTemplates | TryConnection):
            return output.post_mortem("Timeout", f"there was no answer in {limit:g} s")
        fix = "Move slow or endless work into a task, or raise [core] dagbag_import_timeout."
        return output.post_mortem(IMPORT_TIMEOUT, f"the file was still running after {limit:g} s", fix)
