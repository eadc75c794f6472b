"""A group of tasks that serve for as long as a block lasts."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class _EndError(Exception):
    pass


@contextlib.asynccontextmanager
async def service_group() -> AsyncIterator[asyncio.TaskGroup]:
    """What is left in it then is cancelled. The first error of the block or of a task is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
            raise _EndError
    except BaseExceptionGroup as errors:
        first: BaseException | None = errors.split(_EndError)[1]
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        if first:
            raise first from first.__cause__
