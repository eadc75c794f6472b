"""A record of what happened outside the database: which processes ran, their results, and the replies that they got."""

from windward.model.states import CALLBACK_FOR_STATE, TaskState
from windward.protocol.jobs import RunTask
from windward.protocol.reports import Finished
from windward.store import dags

from system.chaos.invariants import require
from system.chaos.try_checks import Tries


class Ledger:
    def __init__(self, world):
        self.graphs, self.commands = {}, {}
        #: By launch id: its process, its attempt, and the result that the process produced.
        self.processes, self.attempts, self.results = {}, {}, {}
        #: By attempt: the launch whose result the scheduler has confirmed.
        self.confirmed = {}
        self.callbacks_due, self.callbacks_run = set(), set()
        self.tries = Tries(self)
        self._world, self._latest, self._graph_at_start = world, {}, {}

    def record_graph(self, graph):
        self.graphs[dags.graph_digest(graph)] = graph

    def graph_of(self, job):
        return self.graphs[self._run_of(job).graph]

    def record_start(self, process):
        job = process.job
        require(job.id not in self.processes, "a launch has one process", job.id)
        self.processes[job.id] = process
        if isinstance(job, RunTask):
            attempt = self.attempts[job.id] = self._attempt_of(job)
            self._graph_at_start[job.id] = self.graph_of(job)
            earlier, self._latest[attempt[:3]] = self._latest.get(attempt[:3]), process
            require(not (earlier and earlier.is_alive), "a task never runs twice at once", attempt)
        self._world.log(f"{process.worker.name} starts", job.id, self._attempt_of(job))

    def record_result(self, process, result):
        self.results[process.job.id] = result

    def record_reply(self, process, report, reply):
        if isinstance(report, Finished) and reply.error is None and (state := reply.unwrap(TaskState | None)):
            attempt = self.attempts[report.launch]
            require(attempt not in self.confirmed, "an attempt has one accepted result", attempt)
            self.confirmed[attempt] = report.launch
            # A clear in the same step can have given the run a graph that lacks the task.
            specs = (*self.graph_of(process.job).tasks, *self._graph_at_start[report.launch].tasks)
            spec = next(spec for spec in specs if spec.task_id == attempt[1])
            if CALLBACK_FOR_STATE.get(state) in spec.callbacks:
                self.callbacks_due.add((*attempt, CALLBACK_FOR_STATE[state]))

    def record_callback(self, job, event, of_dag):
        if not of_dag:
            self.callbacks_run.add((*self._attempt_of(job), event))

    def _attempt_of(self, job):
        return self._run_of(job).id, job.task.task_id, job.task.map_index, job.task.try_number

    def _run_of(self, job):
        named = job.run.dag_id, job.run.run_id
        return next(run for run in self._world.stored.runs.values() if (run.dag_id, run.run_id) == named)
