"""Run the jobs that have a single result, such as a parse, and mask that result."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from msgspec.structs import replace

from windward.model.dialects import DialectEvidence
from windward.model.errors import WindwardError
from windward.model.plugins import PluginReport
from windward.model.reasons import Failure
from windward.protocol import jobs
from windward.protocol.jobs import FilterEvents, FilterResult, ParseResult, TimetableResult
from windward.protocol.local_worker import JobOutcome, JobResult, ShortJob
from windward.protocol.pods import Manifest
from windward.protocol.reports import MAX_FIELD_KEPT, ConnectionTestResult, RenderResult
from windward.secrets.masking import Masker, SharedMasker, secrets_of_connection
from windward.settings import Settings
from windward.worker.supervisor.process import ProcessOutput
from windward.worker.supervisor.supervisor import ServerLink

ResultT = TypeVar("ResultT", bound=JobResult)
#: Runs a job with some secrets masked, and answers its requests through the link.
RunShortJob = Callable[[ShortJob, Iterable[str], ServerLink], Awaitable[JobOutcome]]

#: The most characters in the explanation of an event filter's decision.
MAX_DETAIL = 500


class ShortJobs:
    """Has runners do short jobs: through the local worker for a server, or through its own supervisor for a command."""

    def __init__(self, settings: Settings, masker: SharedMasker, run: RunShortJob, link: ServerLink) -> None:
        self.settings, self._masker, self._run_job, self._link = settings, masker, run, link

    def with_link(self, link: ServerLink) -> "ShortJobs":
        """Return a copy whose runners' requests are answered through another link."""
        return ShortJobs(self.settings, self._masker, self._run_job, link)

    async def detect_dialects(self, paths: list[str]) -> dict[str, DialectEvidence]:
        """Return the evidence of each file's dialect, without running the files. On an error, return an empty dict."""
        result, _ = await self._run(jobs.DetectDialects(paths), jobs.DetectedDialects)
        return {} if isinstance(result, Failure) else result.evidence

    async def check_policies(self) -> None:
        """Raise if the cluster policies do not load. If the check itself fails, each file's parse shows why."""
        result, _ = await self._run(jobs.CheckPolicies(), jobs.CheckResult)
        if isinstance(result, jobs.CheckResult) and result.error:
            raise WindwardError(f"The cluster policies do not load. {result.error.with_location}")

    async def check_xcom_backend(self) -> Failure | None:
        """Return why `[core] xcom_backend` cannot be used, or None if it can or there is none."""
        if not self.settings.core.has_xcom_backend:
            return None
        result, _ = await self._run(jobs.CheckXComBackend(), jobs.CheckResult)
        if isinstance(result, Failure):
            backend = self.settings.core.xcom_backend
            return replace(result, message=f"[core] xcom_backend is {backend!r}. During its import, {result.message}")
        return result.error

    async def inspect_plugins(self, location: str) -> PluginReport:
        """Load one source of plugins, and return what it adds."""
        result, _ = await self._run(jobs.InspectPlugins(location), PluginReport)
        return PluginReport(error=result, is_fatal=True) if isinstance(result, Failure) else result

    async def run_listeners(self, locations: list[str]) -> Failure | None:
        """Run the listeners' process until it is told to stop. If it ends otherwise, return why."""
        result, _ = await self._run(jobs.RunListeners(locations), jobs.ListenersStopped)
        return result if isinstance(result, Failure) else None

    async def parse_file(self, job: jobs.ParseFile) -> ParseResult:
        """Parse a DAG file. An observed parse of a volatile file has an error as its result."""
        result, output = await self._run(job, ParseResult)
        # A secret that the file read may appear in its DAGs' docs or Params, so mask it until the next parse.
        if isinstance(result, ParseResult) or not job.is_observed:
            self._masker.set_source(f"file {job.path}", output.masker.own_secrets)
        return ParseResult(path=job.path, error=result) if isinstance(result, Failure) else result

    async def evaluate_timetable(self, job: jobs.EvaluateTimetable) -> TimetableResult:
        """Evaluate a custom timetable or partition mappers."""
        result, _ = await self._run(job, TimetableResult)
        return TimetableResult(job=job, error=result) if isinstance(result, Failure) else result

    async def filter_events(self, job: FilterEvents) -> FilterResult:
        """Apply a consumer's event filters."""
        result, output = await self._run(job, FilterResult, job.secrets)
        if isinstance(result, Failure):
            return FilterResult(job=job, error=result)
        decisions = [
            replace(decision, detail=output.masked_text(decision.detail or "", MAX_DETAIL) or None)
            for decision in result.decisions
        ]
        return replace(result, decisions=decisions)

    async def mutate_instances(self, job: jobs.MutateInstances) -> jobs.MutationResult:
        """Call `task_instance_mutation_hook` on task instances."""
        result, output = await self._run(job, jobs.MutationResult, job.run.secrets)
        if isinstance(result, Failure):
            return jobs.MutationResult(job=job, error=result)
        failures = {position: output.masked(failure) for position, failure in result.failures.items()}
        return replace(result, failures=failures)

    async def mutate_pod(self, manifest: Manifest, token: str) -> jobs.PodResult:
        """Call `pod_mutation_hook` on a pod's manifest, which holds this launch token."""
        result, _ = await self._run(jobs.MutatePod(manifest), jobs.PodResult, [token])
        return jobs.PodResult(error=result) if isinstance(result, Failure) else result

    async def render_templates(self, job: jobs.RenderTemplates) -> RenderResult:
        """Render a task's templates, without executing the task."""
        result, output = await self._run(job, RenderResult, job.launch.run.secrets)
        if isinstance(result, Failure):
            return RenderResult(error=result)
        return RenderResult(output.masked_rendering(result.rendering), result.error)

    async def try_connection(self, job: jobs.TryConnection) -> ConnectionTestResult:
        """Test a connection."""
        secrets = secrets_of_connection(job.connection, self.settings.core.sensitive_var_conn_names)
        result, output = await self._run(job, ConnectionTestResult, secrets)
        if isinstance(result, Failure):
            return ConnectionTestResult(False, str(result))
        return ConnectionTestResult(result.works, output.masked_text(result.message, MAX_FIELD_KEPT))

    async def _run(
        self, job: ShortJob, result_type: type[ResultT], secrets: Iterable[str] = ()
    ) -> tuple[ResultT | Failure, ProcessOutput]:
        """Return a job's result or why it has none, and an output that masks the secrets that the job has read."""
        outcome = await self._run_job(job, secrets, self._link)
        output = ProcessOutput(Masker(outcome.secrets, parent=self._masker), None, ())
        if not isinstance(outcome.result, result_type):
            return outcome.failure or Failure("NoResult", "its process sent the result of another job"), output
        error = getattr(outcome.result, "error", None)
        return replace(outcome.result, error=output.masked(error)) if error else outcome.result, output
