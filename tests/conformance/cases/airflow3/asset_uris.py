"""Which spellings of a URI name the same thing, and which are refused."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, task


def seen(action):
    try:
        return action()
    except Exception:
        return "raises"


URIS = [
    "s3://bucket/key/",
    "S3://Bucket/Key",
    "own://host/a?b=2&a=1",
    "own://user:secret@host/a",
    "own://host/a#part",
    "own://host",
    "x-own://host/a/?b=2&a=1",
    "file:///tmp/a/",
    "/plain/path/",
    "just a name",
    "postgres://host/db/schema/table",
    "",
    " ",
]
for uri in URIS:
    probe.parsed(repr(uri), seen(lambda uri=uri: Asset(uri).uri))

produced, wanted = Asset("a3_uris", "own://a3-uris/t/?b=2&a=1"), Asset("a3_uris", "own://a3-uris/t?a=1&b=2")

with DAG("a3_uris_producer", start_date=datetime(2024, 1, 1), schedule="@once"):
    EmptyOperator(task_id="emit", outlets=[produced])

with DAG("a3_uris_consumer", start_date=datetime(2024, 1, 1), schedule=[wanted]):

    @task
    def read(triggering_asset_events=None):
        probe.record("event extras", [[event.extra for event in events] for events in triggering_asset_events.values()])

    read()
