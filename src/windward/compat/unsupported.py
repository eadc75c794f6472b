"""Unsupported parts of Airflow. Each can be imported, and when used raises an error that says what to use instead."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from windward.compat.rendered_fields import RenderedFieldsQuery, RenderedTaskInstanceFields
from windward.model.errors import WindwardError

_NO_SESSIONS = (
    "Tasks have no session on the metadata database. Read with DagRun.find, dag_run.get_task_instances, "
    "XCom.get_one, Variable and Connection; to change or prune things, use the `windward` command."
)


class Session:
    """A placeholder for a database session. It can be passed to the reads that we support, but cannot run queries.

    The one exception is that a task can replace its own rendered fields.
    """

    def query(self, *entities: Any) -> RenderedFieldsQuery:
        if len(entities) != 1 or entities[0] is not RenderedTaskInstanceFields:
            raise WindwardError(f"session.query is not supported. {_NO_SESSIONS}")
        return RenderedFieldsQuery()

    def add(self, instance: Any) -> None:
        if not isinstance(instance, RenderedTaskInstanceFields):
            raise WindwardError(f"session.add is not supported. {_NO_SESSIONS}")
        instance.write()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise WindwardError(f"session.{name} is not supported. {_NO_SESSIONS}")

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass

    commit = rollback = close


NEW_SESSION: Any = None


@contextlib.contextmanager
def create_session() -> Iterator[Session]:
    yield Session()


def provide_session(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that its `session` parameter defaults to a placeholder session."""
    position = list(inspect.signature(func).parameters).index("session")

    @functools.wraps(func)
    def with_session(*args: Any, **kwargs: Any) -> Any:
        if position >= len(args):
            kwargs.setdefault("session", Session())
        return func(*args, **kwargs)

    return with_session


def clear_task_instances(*args: Any, **kwargs: Any) -> NoReturn:
    raise WindwardError("clear_task_instances is not supported. Call set_state(None) on each task instance.")


def expand_alias_to_assets(*args: Any, **kwargs: Any) -> NoReturn:
    raise WindwardError("expand_alias_to_assets is not supported. Read the alias's events in inlet_events.")


engine = Session()


class _Table(type):
    """The metaclass of Airflow's ORM models, any use of which raises an error."""

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        cls()

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise WindwardError(f"Airflow's table {cls.__name__} is not supported. {_NO_SESSIONS}")


DagModel = _Table("DagModel", (), {})
DagTag = _Table("DagTag", (), {})
ImportError_ = _Table("ImportError", (), {})
Log = _Table("Log", (), {})
Pool = _Table("Pool", (), {})
SerializedBaseOperator = _Table("SerializedBaseOperator", (), {})
SerializedDAG = _Table("SerializedDAG", (), {})
SerializedMappedOperator = _Table("SerializedMappedOperator", (), {})
SlaMiss = _Table("SlaMiss", (), {})
TaskFail = _Table("TaskFail", (), {})
TaskReschedule = _Table("TaskReschedule", (), {})
