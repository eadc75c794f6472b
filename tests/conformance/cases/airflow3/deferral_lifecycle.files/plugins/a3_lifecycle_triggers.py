"""The trigger behind the deferral_lifecycle case."""

import asyncio

from airflow.triggers.base import BaseTrigger, TriggerEvent


class PayloadTrigger(BaseTrigger):
    def __init__(self, payload):
        super().__init__()
        self.payload = payload

    def serialize(self):
        return "a3_lifecycle_triggers.PayloadTrigger", {"payload": self.payload}

    async def run(self):
        await asyncio.sleep(10)  # real Airflow can fail a task that resumes before its scheduler saw it defer
        yield TriggerEvent(self.payload)
