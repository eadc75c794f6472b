import json
from datetime import UTC, datetime
from typing import Any

import click

from windward.cli import home, options, output, rows
from windward.cli.output import Row
from windward.model.assets import AssetSpec, uri_key
from windward.model.records import AssetEvent, Run
from windward.protocol.commands import EmitAssetEvent, TriggerDagRun
from windward.queries import assets, lookups
from windward.store.db.database import Transaction

command = options.Group("assets", help="See assets (Airflow 2's datasets) and their events, and emit one by hand.")

asset_name = click.argument("name", metavar="ASSET")


@command.command("list")
@options.form
def list_assets(form: str) -> None:
    """List the assets that DAGs declare, with what produces and what consumes each."""
    with home.opened() as here:
        here.refresh()
        with here.read() as tx:
            found = [_row(tx, each) for each in assets.declared_assets(tx)]
    output.show(found, form, if_empty="No DAG declares an asset.")


@command.command()
@click.option("--name", "--uri", "name", required=True, help="The asset's name or URI.")
@options.form
def details(name: str, form: str) -> None:
    """Show one asset."""
    with home.opened() as here:
        here.refresh()
        with here.read() as tx:
            output.show([_row(tx, assets.get_asset(tx, name))], form)


@command.command()
@asset_name
@click.option("--limit", type=click.IntRange(1, 10_000), default=20, help="By default, 20.")
@options.form
def events(name: str, limit: int, form: str) -> None:
    """List an asset's latest events, and what became of each for each consumer. ASSET is a name or a URI."""
    with home.opened() as here:
        asset = _asset(here, name)
        with here.read() as tx:
            found = [_of_event(tx, *each) for each in assets.latest_events(tx, uri_key(asset.uri), limit)]
    output.show(found, form, if_empty="It has no events yet.")


@command.command()
@asset_name
@click.option("--extra", type=options.JSON, default="{}", help="A JSON object that goes with the event.")
@click.option("--partition-key", help="The partition that was updated.")
@options.form
def emit(name: str, extra: dict[str, Any], partition_key: str | None, form: str) -> None:
    """Record that an asset was updated from outside, which can start its consumers."""
    with home.opened() as here:
        asset = _asset(here, name)
        key = here.send(EmitAssetEvent(asset.uri, asset.name, json.dumps(extra).encode(), partition_key))
        with here.read() as tx:
            output.show([_of_event(tx, *each) for each in assets.events_by_id(tx, key)], form)


@command.command()
@click.option("--name", "--uri", "name", required=True, help="The asset's name or URI.")
@options.form
def materialize(name: str, form: str) -> None:
    """Trigger the one DAG that produces an asset."""
    with home.opened() as here:
        here.refresh()
        with here.read() as tx:
            dag_id = assets.get_asset(tx, name).only_producer()
        run_id = here.send(TriggerDagRun(dag_id=dag_id)).run_id
        with here.read() as tx:
            output.show([rows.of_run(lookups.get_run(tx, dag_id, run_id))], form, ("dag_id", *rows.RUN_COLUMNS))


def _asset(here: home.Home, name: str) -> AssetSpec:
    here.refresh()
    with here.read() as tx:
        return assets.get_asset(tx, name).asset


def _row(tx: Transaction, each: assets.DeclaredAsset) -> Row:
    problems = [seen.problem for seen in assets.failing_cursors(tx) if seen.uri == each.asset.uri]
    sides = {"producers": each.producers, "consumers": each.consumers}
    return {"name": each.asset.name, "uri": each.asset.uri, **sides, "problems": problems}


def _of_event(tx: Transaction, event: AssetEvent, run: Run | None) -> Row:
    details = assets.delivery_details(tx, event.id)
    fates = assets.delivery_statuses(tx, event.id)
    explained = ((dag_id, fate) for dag_id, fate, run_id in fates if not run_id or dag_id in details)
    return {
        "id": event.id,
        "timestamp": event.created_at,
        "partition_key": event.partition_key,
        "source": assets.describe_source(event, run),
        "consumers": [f"{dag_id}: {fate} {run_id or ''}".strip() for dag_id, fate, run_id in fates],
        "reasons": [
            f"{name}: {assets.describe_delivery(tx, name, fate, details.get(name), datetime.now(UTC))}"
            for name, fate in explained
        ],
    }
