"""A scheduler and a database of its own, for one test. Tasks run in this process, so a debugger can stop in them."""

import contextlib
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from windward.model.dialects import Dialect, Mark, Marks
from windward.model.errors import WindwardError
from windward.model.states import TaskState
from windward.protocol.commands import SetPaused, SetPool
from windward.protocol.jobs import Deadline, Described, Loaded, LoadedDag, Work
from windward.protocol.reports import Finished, Started
from windward.protocol.requests import Mask, Query, Question, Reply
from windward.runner import interrupts
from windward.scheduler.answers import answer
from windward.scheduler.messages import FileLoaded, Message, Notice
from windward.scheduler.owner import Scheduler
from windward.scheduler.step import Role
from windward.sdk import runtime
from windward.secrets.masking import Masker
from windward.settings import Settings
from windward.store.database import Store

T = TypeVar("T")


class Sandbox:
    """It is the SDK's runtime and the runner's line, in place of a supervisor."""

    def __init__(self, store: Store, settings: Settings, masker: Masker) -> None:
        self.store = store
        self.jobs: deque[Work] = deque()
        self.on_notice: Callable[[Notice], None] = lambda _: None
        self._masker = masker
        self._scheduler = Scheduler(store, replace(settings, core=replace(settings.core, parallelism=1)), Role.TEST)
        self._skipped = timedelta()
        self._lock = threading.RLock()

    def add(self, path: str, described: Described) -> None:
        spec = described.spec
        dag = LoadedDag(dag_id=spec.dag_id, readings={spec.dialect: described})
        self.send(FileLoaded(Loaded(path=path, marks=Marks(Mark(spec.dialect, "a test", path, 1)), dags=[dag])))
        self.ask(SetPaused([spec.dag_id], paused=False))
        for pool in {task.pool for task in described.graph.tasks}:
            self.ask(SetPool(pool, slots=-1))

    def send(self, message: Message) -> Reply:
        replies: list[Reply] = []
        with self._lock, interrupts.held():
            self._scheduler.submit(message, replies.append)
            self._catch_up()
        return replies[0]

    def skip_wait(self) -> bool:
        """Move the clock on to whatever is next, such as a retry. False if nothing is."""
        if alarm := self._scheduler.next_alarm():
            self._skipped += max(alarm - self._now(), timedelta())
            self._catch_up()
        return alarm is not None

    def ask(self, question: Question[T]) -> T:
        if isinstance(question, Mask):
            self._masker.add(question.secrets)
            reply = Reply()
        else:
            reply = answer(self.store, question) if isinstance(question, Query) else self.send(question)  # type: ignore[arg-type]
        value: T = reply.open(question.answer)
        return value

    def tell(self, news: Started | Deadline) -> None:
        if isinstance(news, Started):
            self.send(news)

    def settle(self, result: Finished) -> TaskState | None:
        state: TaskState | None = self.send(result).open(TaskState | None)
        return state

    def dialect_of(self, path: str) -> Dialect:
        return Dialect.TWO  # Never asked: a test runs its file and its tasks within a reading.

    def test(self, dag: object, **options: Any) -> NoReturn:
        raise WindwardError('dag.test() was called as the file was loaded. Put it under `if __name__ == "__main__":`.')

    def _now(self) -> datetime:
        return datetime.now(UTC) + self._skipped

    def _catch_up(self) -> None:
        while self._scheduler.has_work(now := self._now()):
            actions = self._scheduler.step(now)
            self.jobs += actions.launches
            for notice in actions.notices:
                self.on_notice(notice)


@contextlib.contextmanager
def sandbox(masker: Masker) -> Iterator[Sandbox]:
    """It starts with the home's Variables and connections, and leaves the home as it was."""
    settings = runtime.settings()
    with tempfile.TemporaryDirectory(prefix="windward-test-") as folder, Store.scratch(Path(folder), settings) as store:
        box = Sandbox(store, settings, masker)
        with runtime.using(box):
            yield box
