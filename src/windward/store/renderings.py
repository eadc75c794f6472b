"""What a task's templates and links came to, in its latest attempt."""

import sqlalchemy as sa

from windward.model.records import TaskKey
from windward.protocol.reports import Rendering
from windward.store.database import Transaction
from windward.store.schema import rendering

_TASK = [rendering.c[name] == sa.bindparam(name) for name in TaskKey._fields]
_DELETE, _INSERT, _SELECT = (
    rendering.delete().where(*_TASK),
    rendering.insert(),
    sa.select(rendering.c.content).where(*_TASK),
)


def put(tx: Transaction, task: TaskKey, content: Rendering) -> None:
    tx.execute(_DELETE, task._asdict())
    tx.execute(_INSERT, task._asdict() | {"content": content})


def get(tx: Transaction, task: TaskKey) -> Rendering | None:
    content = tx.scalar(_SELECT, task._asdict())
    return content if isinstance(content, Rendering) else None
