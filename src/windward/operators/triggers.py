"""The built-in triggers."""

import asyncio
import glob
import os
from collections.abc import AsyncIterator
from datetime import datetime, timedelta
from typing import Any

from windward.model.waits import Awaited, Until
from windward.sdk import dates
from windward.sdk.triggers import BaseEventTrigger, BaseTrigger, TaskSuccessEvent, TriggerEvent


class DateTimeTrigger(BaseTrigger):
    def __init__(
        self, moment: datetime | None = None, *, end_from_trigger: bool = False, target_time: datetime | None = None
    ) -> None:
        moment = moment or target_time
        if not isinstance(moment, datetime) or moment.tzinfo is None:
            raise ValueError(f"DateTimeTrigger needs a datetime with a time zone, not {moment!r}.")
        self.moment = dates.convert_to_utc(moment)
        self.end_from_trigger = end_from_trigger

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow.triggers.temporal.DateTimeTrigger", {
            "moment": self.moment,
            "end_from_trigger": self.end_from_trigger,
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        # In steps, since the wall clock can move while we sleep.
        while (left := self.moment.timestamp() - dates.utcnow().timestamp()) > 0:
            await asyncio.sleep(min(left, 60))
        yield self._event()

    def held_as(self) -> tuple[Awaited, TriggerEvent] | None:
        return (Until(dates.plain(self.moment)), self._event()) if type(self).__module__ == __name__ else None

    def _event(self) -> TriggerEvent:
        return TaskSuccessEvent() if self.end_from_trigger else TriggerEvent(self.moment)


class TimeDeltaTrigger(DateTimeTrigger):
    def __init__(self, delta: timedelta, *, end_from_trigger: bool = False) -> None:
        super().__init__(dates.utcnow() + delta, end_from_trigger=end_from_trigger)


class FileTrigger(BaseTrigger):
    """Fires once a file matches `filepath`, which may be a glob."""

    def __init__(self, filepath: str, recursive: bool = False, poke_interval: float = 5.0) -> None:
        self.filepath, self.recursive, self.poke_interval = filepath, recursive, poke_interval

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {"filepath": self.filepath, "recursive": self.recursive, "poke_interval": self.poke_interval}
        return "airflow.triggers.file.FileTrigger", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while not has_file(self.filepath, self.recursive):
            await asyncio.sleep(self.poke_interval)
        yield TriggerEvent(True)


class FileDeleteTrigger(BaseEventTrigger):
    """Fires once the file exists, and deletes it, so that it can fire again."""

    def __init__(self, filepath: str, poke_interval: float = 5.0) -> None:
        self.filepath, self.poke_interval = filepath, poke_interval

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow.triggers.file.FileDeleteTrigger", {
            "filepath": self.filepath,
            "poke_interval": self.poke_interval,
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while not os.path.isfile(self.filepath):
            await asyncio.sleep(self.poke_interval)
        os.remove(self.filepath)
        yield TriggerEvent(True)


class DirectoryFileDeleteTrigger(FileDeleteTrigger):
    def __init__(self, *, directory: str, filename: str, poke_interval: float = 5.0) -> None:
        super().__init__(os.path.join(directory, filename), poke_interval)
        self.directory, self.filename = directory, filename

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {"directory": self.directory, "filename": self.filename, "poke_interval": self.poke_interval}
        return "airflow.triggers.file.DirectoryFileDeleteTrigger", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        async for _ in super().run():
            yield TriggerEvent({"filepath": self.filepath})


def has_file(pattern: str, recursive: bool) -> bool:
    """A folder that matches counts if there is a file somewhere in it."""
    matches = glob.iglob(pattern, recursive=recursive)
    return any(os.path.isfile(path) or any(files for _, _, files in os.walk(path)) for path in matches)
