"""The real scheduler, engine and store, with a clock that the test moves and workers that the test plays."""

import json
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from windward.model.dialects import DialectEvidence, DialectSign
from windward.model.reasons import Failure
from windward.protocol.commands import TriggerDagRun
from windward.protocol.jobs import EvaluateTimetable, MutateInstances, ParsedDag, ParseResult, RunTask
from windward.protocol.reports import EmittedEvent, Finished, Outcome, Started
from windward.queries import lookups
from windward.queries.formatting import task_name
from windward.scheduler.messages import FileParsed
from windward.scheduler.scheduler import Scheduler
from windward.scheduler.step import SERVER
from windward.sdk import runtime
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.serialization import serialize_dag
from windward.settings.schema import Database
from windward.store import dags, runs
from windward.store.db.database import Store

from support import databases

START = datetime(2024, 1, 1, tzinfo=UTC)


def work(task_id, **options):
    """A task that needs a process."""
    return BaseOperator(task_id=task_id, **options)


class Simulation:
    def __init__(self, folder, **core):
        settings = runtime.settings()
        self.settings = replace(
            settings,
            core=replace(settings.core, **{"dags_are_paused_at_creation": False, **core}),
            scheduler=replace(settings.scheduler, min_file_process_interval=1e9),
        )
        if url := databases.fresh(databases.SELECTED):
            self.store = Store.open(replace(self.settings, home=folder, database=Database(sql_alchemy_conn=url)))
        else:
            self.store = Store.scratch(folder, self.settings)
        self.now = START + timedelta(days=10, hours=12)
        self.jobs, self.stops, self.notices, self.triggers, self.timetable_calls = [], [], [], [], []
        self.filter_calls, self.mutation_calls, self.offers, self._files = [], [], [], {}
        self.mode = SERVER
        self.restart()

    def restart(self):
        """A new scheduler that knows only what is stored."""
        self.scheduler = Scheduler(self.store, self.settings, self.mode)
        self.settle()
        for message in self._files.values():
            self.send(message)

    def load(self, *made, path="/dags/a.py", noticed_at=None):
        found = [ParsedDag(dag_id=dag.dag_id, by_dialect={dag.dialect: serialize_dag(dag)}) for dag in made]
        marks = DialectEvidence(DialectSign(made[0].dialect, "a test", path, 1)) if made else DialectEvidence()
        self._files[path] = FileParsed(ParseResult(path=path, evidence=marks, dags=found), noticed_at=noticed_at)
        self.send(self._files[path])

    def trigger(self, dag, conf=None, **options):
        if dag.dag_id not in self.scheduler.state.dags:
            self.load(dag, path=f"/dags/{dag.dag_id}.py")
        self.now += timedelta(seconds=1)
        return self.ask(TriggerDagRun(dag_id=dag.dag_id, conf=json.dumps(conf or {}).encode(), **options)).run_id

    def send(self, message):
        replies = []
        self.scheduler.submit(message, replies.append)
        self.settle()
        return replies[0]

    def ask(self, question):
        return self.send(question).unwrap(question.reply_type)

    def ask_now(self, question):
        """Like `ask`, but take no more steps than the reply needs."""
        replies = []
        self.scheduler.submit(question, replies.append)
        while not replies:
            self.step()
        return replies[0].unwrap(question.reply_type)

    def settle(self):
        while self.scheduler.has_work(self.now):
            self.step()

    def step(self):
        actions = self.scheduler.step(self.now)
        self.jobs += actions.launches
        self.stops += actions.stops
        self.triggers += actions.triggers
        for call in actions.runner_calls:
            calls = {EvaluateTimetable: self.timetable_calls, MutateInstances: self.mutation_calls}
            calls.get(type(call), self.filter_calls).append(call)
        self.offers += actions.offers
        self.notices += actions.notices

    def wait(self, **time):
        self.now += timedelta(**time)
        self.settle()

    @property
    def launched(self):
        return [task_name(job.task) for job in self.jobs if isinstance(job, RunTask)]

    def start(self, name):
        """Take the oldest launch of a task, as a worker would."""
        job = next(job for job in self.jobs if isinstance(job, RunTask) and task_name(job.task) == name)
        self.jobs.remove(job)
        self.send(Started(launch=job.id))
        return job

    def finish(self, task, outcome=Outcome.SUCCESS, **more):
        job = self.start(task) if isinstance(task, str) else task
        failure = Failure("ValueError", "on purpose") if "failed" in outcome else None
        self.send(Finished(launch=job.id, outcome=Outcome(outcome), failure=failure, **more))
        return job

    def produce(self, name, *assets):
        return self.finish(name, events=[EmittedEvent(asset.spec) for asset in assets])

    def dag(self, dag_id):
        with self.store.read() as tx:
            return dags.get_dag(tx, dag_id)

    def runs(self, dag):
        """Oldest first."""
        with self.store.read() as tx:
            return runs.list_runs(tx, dag.dag_id)[::-1]

    def tasks(self, dag, run=-1):
        found = self.runs(dag)[run]
        with self.store.read() as tx:
            return {task_name(task): task for task, _ in lookups.instances_with_attempts(tx, found)}

    def states(self, dag, run=-1):
        return {name: task.state for name, task in self.tasks(dag, run).items()}

    def why(self, dag, name, run=-1):
        return str(self.tasks(dag, run)[name].reason)
