"""Runs jobs in processes of their own, and stands between them and the server."""

import contextlib
import copy
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, cast

import msgspec

from windward.logs.files import LogFile, LogFolder
from windward.model.dialects import Marks
from windward.model.errors import WindwardError
from windward.model.failures import Failure
from windward.protocol.commands import Observe, Trigger, Write
from windward.protocol.jobs import (
    Consult,
    Consulted,
    Examine,
    Examined,
    Job,
    Load,
    Loaded,
    Preview,
    Survey,
    Surveyed,
    TryConnection,
    Verdict,
    Vet,
    Vetted,
    Work,
)
from windward.protocol.parents import OWNER_VARIABLE
from windward.protocol.reports import MAX_FIELD_KEPT, ConnectionTried, Finished, Previewed, Report, Suspended
from windward.protocol.requests import Mask, PushXCom, Query, Redact, Reply, SetState, SetVariable
from windward.protocol.wire import Secrets
from windward.secrets.masking import Masker, secrets_of_connection, secrets_of_environment
from windward.secrets.shared import SharedMasker
from windward.settings import Settings, environment_with_file, runner_environment
from windward.supervisor.output import Output
from windward.supervisor.parents import Parents
from windward.supervisor.process import FromRunner, Inspected, Process

IMPORT_TIMEOUT = "ImportTimeout"
MAX_DETAIL = 500

#: Messages whose values are stored, each with the secrets that it holds.
_Stored = Finished | Suspended | PushXCom | SetState | SetVariable | Trigger | Observe


class Link(Protocol):
    """The way to the server."""

    async def ask(self, message: Query | Write | Report) -> Reply:
        """Return once the message has been answered, however long the server or its database is away."""

    def tell(self, report: Report) -> None:
        """Send without waiting, in order with everything else."""


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        link: Link | None = None,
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
        self.parents = Parents(
            {**environment, **runner_environment(settings), OWNER_VARIABLE: owner}, settings.core.dagbag_import_timeout
        )
        #: How often each callback that is still owed has failed to start.
        self.false_starts: dict[object, int] = {}
        more_names = settings.core.sensitive_var_conn_names
        self.masker = masker or SharedMasker(secrets_of_environment(environment_with_file(settings), more_names))

    @property
    def link(self) -> Link:
        assert self._link, "one without a link only lends its parents"
        return self._link

    def linked_to(self, link: Link, log_folder: Path | None = None) -> "Supervisor":
        """One with the same warm parents."""
        other = copy.copy(self)
        other._link, other.logs = link, LogFolder(log_folder) if log_folder else self.logs
        return other

    def output_to(self, log: LogFile | None, secrets: Iterable[str] = (), within: Output | None = None) -> Output:
        """Each has a masker of its own, so that one run's secrets do not strike words out of another's log."""
        masker = Masker(secrets, within=within.masker if within else self.masker)
        return Output(masker, log, [str(self.settings.dags_folder), str(self.settings.plugins_folder)])

    @contextlib.asynccontextmanager
    async def started(self, job: Job, libraries: Sequence[str], output: Output) -> AsyncIterator[Process]:
        process = await Process.start(self.parents, libraries, job.id if isinstance(job, Work) else "", output.feed)
        try:
            await process.send(job)
            yield process
        finally:
            process.close()

    async def next_news(self, process: Process, output: Output) -> FromRunner | None:
        """Answer the process's questions until it has something to report, or has ended."""
        while True:
            message = await process.receive()
            if isinstance(message, _Stored) and (own := output.masker.own):
                message = msgspec.structs.replace(message, secrets=Secrets(own))
            if isinstance(message, Mask):
                output.masker.add(message.secrets)
                if message.everywhere:
                    self.masker.add_recent(message.secrets)
                await process.send(Reply())
            elif isinstance(message, Redact):
                await process.send(Reply.of(output.masker.mask(message.text)))
            elif isinstance(message, Query | Write):
                await process.send(await self.link.ask(message))
            else:
                return message

    async def survey(self, paths: list[str]) -> dict[str, Marks]:
        """Marks are only hints here: a survey that fails gives none, and each file's load shows why."""
        result = await self._inspect(Survey(paths))
        return result.marks if isinstance(result, Surveyed) else {}

    async def vet_policies(self) -> None:
        """If no runner can tell, each file's load will."""
        if isinstance(result := await self._inspect(Vet()), Vetted) and (error := result.error):
            raise WindwardError(f"The cluster policies do not load. {f'{error.location}: {error}'.removeprefix(': ')}")

    async def load(self, job: Load) -> Loaded:
        output = self.output_to(None)
        result = await self._inspect(job, output=output)
        # A secret that a file got as it loaded may be in its DAGs' docs or Params for as long as they are in force.
        self.masker.set_source(f"file {job.path}", output.masker.own)
        return Loaded(path=job.path, error=result) if isinstance(result, Failure) else cast(Loaded, result)

    async def consult(self, job: Consult) -> Consulted:
        result = await self._inspect(job, job.code.libraries)
        return Consulted(question=job, error=result) if isinstance(result, Failure) else cast(Consulted, result)

    async def examine(self, job: Examine) -> Examined:
        output = self.output_to(None, job.secrets)
        result = await self._inspect(job, job.code.libraries, output)
        if not isinstance(result, Examined):
            return Examined(question=job, error=cast(Failure, result))
        verdicts = [
            Verdict(each.event, each.fate, output.shown(each.detail or "", MAX_DETAIL) or None)
            for each in result.verdicts
        ]
        return msgspec.structs.replace(result, verdicts=verdicts)

    async def preview(self, job: Preview) -> Previewed:
        output = self.output_to(None, job.launch.run.secrets)
        result = await self._inspect(job, job.launch.code.libraries, output)
        if not isinstance(result, Previewed):
            return Previewed(error=cast(Failure, result))
        return Previewed(output.masked_rendering(result.rendering), result.error)

    async def try_connection(self, job: TryConnection) -> ConnectionTried:
        output = self.output_to(
            None, secrets_of_connection(job.connection, self.settings.core.sensitive_var_conn_names)
        )
        result = await self._inspect(job, output=output)
        if not isinstance(result, ConnectionTried):
            return ConnectionTried(False, str(result))
        return ConnectionTried(result.works, output.shown(result.message, MAX_FIELD_KEPT))

    async def _inspect(
        self,
        job: Survey | Vet | Load | Consult | Examine | Preview | TryConnection,
        libraries: Sequence[str] = (),
        output: Output | None = None,
        *,
        last_try: bool = False,
    ) -> Inspected | Failure:
        output = output or self.output_to(None)
        examines = isinstance(job, Examine)
        limit = self.settings.scheduler.asset_check_timeout if examines else self.settings.core.dagbag_import_timeout
        try:
            async with self.started(job, libraries, output) as process:
                process.set_timeout(limit, lambda: process.terminate(1))
                result = await self.next_news(process, output)
                timed_out = process.was_told_to_stop
                if not isinstance(result, Inspected):
                    await process.eradicate()
        except (OSError, WindwardError) as error:
            return Failure("NoProcess", f"no process could be started to load it: {error}")
        if isinstance(result, Vetted | Loaded | Consulted | Examined | Previewed) and result.error:
            return msgspec.structs.replace(result, error=output.masked(result.error))
        if isinstance(result, Inspected):
            return result
        if process.status is None and not last_try:  # Its parent died, which says nothing about its file.
            return await self._inspect(job, libraries, output, last_try=True)
        if not timed_out:
            return output.death(process.status)
        if examines:
            fix = "Make it quicker, or raise [scheduler] asset_check_timeout."
            return output.post_mortem("Timeout", f"it was still being examined after {limit:g} s", fix)
        if isinstance(job, Preview | TryConnection):
            return output.post_mortem("Timeout", f"there was no answer in {limit:g} s")
        fix = "Move slow or endless work into a task, or raise [core] dagbag_import_timeout."
        return output.post_mortem(IMPORT_TIMEOUT, f"the file was still running after {limit:g} s", fix)
