"""Code that the DAG files import. A gate is a file in the folder that SIGNALS names."""

import asyncio
import os
import time
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from airflow.triggers.base import BaseTrigger, TriggerEvent


@dataclass
class Price:
    amount: Decimal
    currency: str


def is_open(gate):
    return Path(os.environ["SIGNALS"], f"{gate}.open").exists()


def wait_until_open(gate):
    while not is_open(gate):
        time.sleep(0.1)


class GateTrigger(BaseTrigger):
    def __init__(self, gate):
        super().__init__()
        self.gate = gate

    def serialize(self):
        return "shared.GateTrigger", {"gate": self.gate}

    async def run(self):
        while not is_open(self.gate):
            await asyncio.sleep(0.1)
        yield TriggerEvent({"opened": self.gate})
