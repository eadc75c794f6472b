"""The trigger behind the deferral_endings case."""

import asyncio

from airflow.triggers.base import BaseTrigger, TaskFailedEvent, TaskSkippedEvent, TaskSuccessEvent, TriggerEvent


class EndingTrigger(BaseTrigger):
    def __init__(self, ending):
        super().__init__()
        self.ending = ending

    def serialize(self):
        return "a2_ending_triggers.EndingTrigger", {"ending": self.ending}

    async def run(self):
        await asyncio.sleep(10)  # real Airflow can fail a task that resumes before its scheduler saw it defer
        if self.ending == "raise":
            raise ValueError("on purpose")
        if self.ending == "late":
            await asyncio.sleep(120)
            yield TriggerEvent("late")
        elif self.ending == "two":
            yield TriggerEvent("first")
            yield TriggerEvent("second")
        elif self.ending == "success":
            yield TaskSuccessEvent(xcoms={"rows": 3})
        elif self.ending == "failed":
            yield TaskFailedEvent()
        elif self.ending == "skipped":
            yield TaskSkippedEvent()
