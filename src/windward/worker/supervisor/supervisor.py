"""The supervisor: run jobs in runner processes, and pass their requests on to the server."""

import contextlib
import copy
import logging
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from windward.logs.writer import LogFolder
from windward.model.errors import WindwardError
from windward.model.reasons import Failure
from windward.model.spec import Policy
from windward.protocol import jobs
from windward.protocol.commands import AdvanceCursor, TriggerDagRun, WriteRequest
from windward.protocol.fork_server import OWNER_VARIABLE
from windward.protocol.jobs import FilterEvents, Job
from windward.protocol.local_worker import JobOutcome, JobResult, ShortJob
from windward.protocol.reports import MAX_FIELD_KEPT, Finished, Report, Suspended
from windward.protocol.task_api import (
    BeginPolicyImport,
    EndPolicyImport,
    MaskSecrets,
    MaskText,
    PushXCom,
    Query,
    Reply,
    SetState,
    SetVariable,
)
from windward.protocol.wire import Secrets
from windward.secrets.masking import Masker, SharedMasker, secrets_of_environment
from windward.settings import Settings, environment_with_file, runner_environment
from windward.worker.supervisor.fork_servers import ForkServerPool
from windward.worker.supervisor.policy_packages import PolicyPackages
from windward.worker.supervisor.preloaded_files import PreloadedFiles
from windward.worker.supervisor.process import FromRunner, LineWriter, ProcessOutput, RunnerProcess

log = logging.getLogger(__name__)

#: The kind of failure of a DAG file that ran past `[core] dagbag_import_timeout`.
IMPORT_TIMEOUT = "ImportTimeout"
#: The kind of failure of a cluster policy that ran for longer than that.
POLICY_TIMEOUT = "PolicyTimeout"

#: Messages whose values are stored. They carry the launch's secrets, so that the server can detect them in the values.
_Stored = Finished | Suspended | PushXCom | SetState | SetVariable | TriggerDagRun | AdvanceCursor


class ServerLink(Protocol):
    """How a supervisor sends its runners' requests and reports to the server."""

    async def ask(self, message: Query | WriteRequest | Report) -> Reply:
        """Send a message and return its reply, however long the server or its database is unreachable."""

    def tell(self, report: Report) -> None:
        """Send a report without waiting, in order with all other messages."""


class Supervisor:
    """Starts runners, masks their output and answers their requests."""

    def __init__(
        self,
        settings: Settings,
        link: ServerLink | None = None,
        *,
        owner: str,
        masker: SharedMasker | None = None,
        logs: LogFolder | None = None,
        environment: Mapping[str, str] = {},
        on_shared_secrets: Callable[[list[str]], object] = lambda _: None,
    ) -> None:
        """Set up a supervisor. `owner` tags its processes for crash cleanup; `environment` has runners' defaults."""
        self.settings = settings
        self._link, self.logs = link, logs or LogFolder(settings.log_folder)
        self.fork_servers = ForkServerPool(
            {**environment, **runner_environment(settings), OWNER_VARIABLE: owner}, settings.core.dagbag_import_timeout
        )
        self._policy_packages = PolicyPackages()
        self._preloaded_files = PreloadedFiles(self.fork_servers, settings.core.dagbag_import_timeout)
        self._on_shared_secrets = on_shared_secrets
        #: How often each pending callback has failed to start.
        self.false_starts: dict[object, int] = {}
        sensitive_names = settings.core.sensitive_var_conn_names
        self.masker = masker or SharedMasker(secrets_of_environment(environment_with_file(settings), sensitive_names))

    @property
    def link(self) -> ServerLink:
        assert self._link, "use with_link() first"
        return self._link

    @property
    def _may_preload_files(self) -> bool:
        # Only Linux shows what compiled code does. Policies that do not load must be reported by each runner.
        if sys.platform != "linux" or self._policy_packages.notices:
            return False
        return not self.settings.core.execute_tasks_new_python_interpreter

    def with_link(self, link: ServerLink, log_folder: Path | None = None) -> "Supervisor":
        """Return a supervisor that shares this one's fork servers, and reports through another link."""
        other = copy.copy(self)
        other._link, other.logs = link, LogFolder(log_folder) if log_folder else self.logs
        return other

    def new_output(
        self, log: LineWriter | None, secrets: Iterable[str] = (), within: ProcessOutput | None = None
    ) -> ProcessOutput:
        """Return an output with its own masker, so that one run's secrets do not mask words in another's log."""
        masker = Masker(secrets, parent=within.masker if within else self.masker)
        user_folders = self.settings.dags_folder, self.settings.plugins_folder, self.settings.config_folder
        return ProcessOutput(masker, log, [str(folder) for folder in user_folders])

    @contextlib.asynccontextmanager
    async def runner(self, job: Job, libraries: Sequence[str], output: ProcessOutput) -> AsyncIterator[RunnerProcess]:
        """Start a runner and send it the job. Kill it when the block ends."""
        launch, process = "", None
        if isinstance(job, jobs.LaunchJob):
            launch = job.id
            if self._may_preload_files:
                process = await self._preloaded_files.start_runner(job, self.link.ask, output)
        process = process or await RunnerProcess.start(self.fork_servers, libraries, launch, output.feed)
        with contextlib.closing(process):
            await process.send(job)
            yield process

    async def next_report(self, process: RunnerProcess, output: ProcessOutput) -> FromRunner | None:
        """Answer the runner's requests until it sends a report, and return that. None if it has ended."""
        while True:
            message = await process.receive()
            if isinstance(message, _Stored) and (secrets := output.masker.own_secrets):
                message = replace(message, secrets=Secrets(secrets))
            if isinstance(message, MaskSecrets):
                output.masker.add(message.secrets)
                if message.everywhere:
                    self.masker.add_recent(message.secrets)
                    self._on_shared_secrets(message.secrets)
                await process.send(Reply())
            elif isinstance(message, MaskText):
                await process.send(Reply.of(output.masker.mask(message.text)))
            elif isinstance(message, BeginPolicyImport):
                why = self._policy_packages.reason_to_skip(message.package, may_retry=process.has_timeout)
                process.importing_policies = None if why else message.package
                await process.send(Reply.of(why))
            elif isinstance(message, EndPolicyImport):
                process.importing_policies = None
                error = message.error and output.masked_text(message.error, MAX_FIELD_KEPT)
                self._policy_packages.note_import(message.package, error)
            elif isinstance(message, Query | WriteRequest):
                await process.send(await self.link.ask(message))
            else:
                return message

    def skip_fatal_policies(self, process: RunnerProcess, output: ProcessOutput, *, timed_out: bool) -> bool:
        """Skip the package whose policies a runner was importing when it ended. Return whether to repeat its job."""
        if not process.importing_policies or process.status is None:
            return False
        if timed_out:
            why = "Their import was still running after [core] dagbag_import_timeout"
        else:
            why = f"During their import, {output.failure_from_exit(process.status).message}"
        fix = "Install another version of the package, or remove it."
        return self._policy_packages.note_fatal_import(process.importing_policies, f"{why}. {fix}")

    async def run_short_job(self, job: ShortJob, secrets: Iterable[str], link: ServerLink) -> JobOutcome:
        """Run a job that has a single result, with these secrets masked, and answer its requests through `link`."""
        output = self.new_output(_ListenerLog() if isinstance(job, jobs.RunListeners) else None, secrets)
        result = await self.with_link(link)._run_job(job, output, retry=True)
        if isinstance(result, jobs.ParseResult):
            result = replace(result, skipped_policies=dict(self._policy_packages.notices))
        if isinstance(result, jobs.ParseResult) and not result.dags:
            output.close()
            result = replace(result, output=output.last_lines())
        read = Secrets(output.masker.own_secrets)
        return (
            JobOutcome(failure=result, secrets=read) if isinstance(result, Failure) else JobOutcome(result, None, read)
        )

    async def _run_job(self, job: ShortJob, output: ProcessOutput, *, retry: bool) -> JobResult | Failure:
        libraries: Sequence[str] = ()
        if isinstance(job, jobs.EvaluateTimetable | FilterEvents | jobs.MutateInstances):
            libraries = job.code.libraries
        elif isinstance(job, jobs.ParseFile) and job.libraries and self.fork_servers.is_ready_for(job.libraries):
            libraries = job.libraries
        elif isinstance(job, jobs.MutatePod):
            libraries = ["kubernetes.client"]
        elif isinstance(job, jobs.RenderTemplates):
            libraries = job.launch.code.libraries
        timeout = self.settings.core.dagbag_import_timeout
        if isinstance(job, FilterEvents):
            timeout = self.settings.scheduler.asset_check_timeout
        policy = None
        try:
            async with self.runner(job, libraries, output) as process:
                process.set_timeout(timeout, lambda: process.terminate(1))
                while isinstance(result := await self.next_report(process, output), jobs.SetTimeout):
                    timeout, policy = result.timeout.total_seconds() if result.timeout else 0, result.policy
                    process.set_timeout(timeout or None, lambda: process.terminate(1))
                timed_out = process.was_told_to_stop
                if not isinstance(result, JobResult):
                    await process.kill_tree()
        except (OSError, WindwardError) as error:
            return Failure("NoProcess", f"no process could be started to load it: {error}")
        if isinstance(result, JobResult):
            return result
        if process.status is None and retry:  # The fork server died, which is not the file's fault.
            return await self._run_job(job, output, retry=False)
        if self.skip_fatal_policies(process, output, timed_out=timed_out):
            return await self._run_job(job, output, retry=retry)
        if not timed_out:
            return output.failure_from_exit(process.status)
        if isinstance(job, FilterEvents):
            fix = "Speed it up, or raise [scheduler] asset_check_timeout."
            return output.failure_with_stack(
                "Timeout", f"its event filters were still running after {timeout:g} s", fix
            )
        if policy in (Policy.TASK_INSTANCE, Policy.POD):
            message = f"the cluster policy {policy} was still running after {timeout:g} s"
            return output.failure_with_stack(
                POLICY_TIMEOUT, message, "Speed it up, or raise [core] dagbag_import_timeout."
            )
        if isinstance(job, jobs.RenderTemplates | jobs.TryConnection | jobs.RunListeners):
            return output.failure_with_stack("Timeout", f"there was no answer in {timeout:g} s")
        fix = f"Move slow or endless work into a task, or raise {import_limit_name(policy)}."
        return output.failure_with_stack(IMPORT_TIMEOUT, f"the file was still running after {timeout:g} s", fix)


def import_limit_name(policy: Policy | None) -> str:
    """Return what has set the time limit for executing a DAG file."""
    return f"the limit that {policy} gives it" if policy else "[core] dagbag_import_timeout"


class _ListenerLog:
    """Passes what the listeners' process prints on to the server's output."""

    def write(self, lines: list[str], unfinished: str = "") -> None:
        if lines:
            log.warning("%s", "\n".join(f"listeners | {line}" for line in lines))

    def close(self) -> None:
        pass
