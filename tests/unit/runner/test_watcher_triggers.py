import asyncio
import json
from types import SimpleNamespace

import pytest

from windward.runner import triggers
from windward.sdk.shared_stream import SharedStreamProducer, reject_shared_stream_event
from windward.sdk.triggers import BaseEventTrigger, TriggerEvent

WATCHER = SimpleNamespace(source=None, asset=SimpleNamespace(uri="inbox", name="inbox"))


class StoreDownError(Exception):
    pass


@pytest.fixture
def watch(monkeypatch):
    """Run a watcher until the event with a given payload cannot be stored, and add each stored one to `steps`."""

    def watch(trigger, steps, last):
        def store(command):
            payload = json.loads(command.extra)["payload"]
            if payload == last:
                raise StoreDownError
            steps.append(f"stored {payload}")

        monkeypatch.setattr(triggers.runtime, "ask", store)
        with pytest.raises(StoreDownError):
            asyncio.run(triggers._run_watcher(WATCHER, lambda _: trigger))

    return watch


class Streaming(BaseEventTrigger):
    def serialize(self):
        return "in_a_dag_file.Streaming", {"topic": "orders"}

    def shared_stream_key(self):
        return "orders"

    async def filter_shared_stream(self, shared_stream):
        async for message in shared_stream:
            if message == "bad":
                reject_shared_stream_event()
            elif message != "other":
                yield TriggerEvent(message)


def test_a_trigger_that_serializes_as_another_class_runs_as_that_class(watch, tmp_path):
    class Choosing(BaseEventTrigger):
        def serialize(self):
            return "airflow.triggers.file.FileDeleteTrigger", {"filepath": str(tmp_path / "flag")}

    (tmp_path / "flag").touch()

    watch(Choosing(), [], last=True)

    assert not (tmp_path / "flag").exists()


def test_a_trigger_filters_its_stream(watch):
    class Plain(Streaming):
        @classmethod
        async def open_shared_stream(cls, kwargs):
            for message in (kwargs["topic"], "other", "last"):
                yield message

    steps = []

    watch(Plain(), steps, last="last")

    assert steps == ["stored orders"]


def test_a_broker_hears_of_a_message_only_after_its_event_is_stored(watch):
    steps = []

    class Producer(SharedStreamProducer):
        async def open_stream(self):
            for offset, message in enumerate(["first", "bad", "other", "lost"]):
                yield message, offset

        async def advance(self, batch):
            steps.extend((offset, outcome.acked, outcome.rejected) for offset, outcome in batch)

        async def aclose(self):
            steps.append("closed")

    class Acknowledging(Streaming):
        @classmethod
        def create_shared_stream_producer(cls, kwargs):
            return Producer()

    watch(Acknowledging(), steps, last="lost")

    assert steps == ["stored first", (0, 1, 0), (1, 0, 1), (2, 1, 0), "closed"]
