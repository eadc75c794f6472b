"""`windward assets`."""

import json
from datetime import UTC, datetime
from typing import Any

import click

from windward.cli import options, output, views
from windward.cli.home import Home, open_home
from windward.model.assets import uri_key
from windward.model.records import AssetEvent, Run
from windward.protocol.commands import EmitAssetEvent, TriggerDagRun
from windward.queries import assets, lookups
from windward.store.db.database import Transaction

group = options.Group("assets", help="List assets (Airflow 2's datasets) and their events, and emit events.")

name_argument = click.argument("name", metavar="ASSET")
name_option = click.option("--name", "--uri", "name", required=True, help="The asset's name or URI.")


@group.command("list")
@options.output
def list_assets(fmt: str) -> None:
    """List the assets that DAGs declare, with their producers and consumers."""
    with open_home() as home, home.read_parsed() as tx:
        listed = [_asset_row(tx, declared) for declared in assets.declared_assets(tx)]
    output.print_rows(listed, fmt, if_empty="No DAG declares an asset.")


@group.command()
@name_option
@options.output
def details(name: str, fmt: str) -> None:
    """Show one asset."""
    with open_home() as home, home.read_parsed() as tx:
        output.print_rows([_asset_row(tx, assets.get_asset(tx, name))], fmt)


@group.command()
@name_argument
@click.option("--limit", type=click.IntRange(1, 10_000), default=20, help="How many events to list. Default: 20.")
@options.output
def events(name: str, limit: int, fmt: str) -> None:
    """List an asset's latest events, and their outcome for each consumer DAG. ASSET is a name or a URI."""
    with open_home() as home, home.read_parsed() as tx:
        key = uri_key(assets.get_asset(tx, name).asset.uri)
        listed = _event_rows(tx, assets.latest_events(tx, key, limit))
    output.print_rows(listed, fmt, if_empty="The asset has no events yet.")


@group.command()
@name_argument
@click.option("--extra", type=options.JSON, default="{}", help="A JSON object to attach to the event.")
@click.option("--partition-key", help="The partition that was updated.")
@options.output
def emit(name: str, extra: dict[str, Any], partition_key: str | None, fmt: str) -> None:
    """Record an external update of an asset, which can trigger its consumers."""
    with open_home() as home:
        asset = _get_asset(home, name).asset
        event_id = home.send(EmitAssetEvent(asset.uri, asset.name, json.dumps(extra).encode(), partition_key))
        with home.read() as tx:
            output.print_rows(_event_rows(tx, assets.events_by_id(tx, event_id)), fmt)


@group.command()
@name_option
@options.output
def materialize(name: str, fmt: str) -> None:
    """Trigger the DAG that produces an asset. The asset must have exactly one producer."""
    with open_home() as home:
        dag_id = _get_asset(home, name).only_producer()
        run_id = home.send(TriggerDagRun(dag_id=dag_id)).run_id
        with home.read() as tx:
            output.print_rows([views.run_row(lookups.get_run(tx, dag_id, run_id))], fmt, ("dag_id", *views.RUN_COLUMNS))


def _get_asset(home: Home, name: str) -> assets.DeclaredAsset:
    with home.read_parsed() as tx:
        return assets.get_asset(tx, name)


def _asset_row(tx: Transaction, declared: assets.DeclaredAsset) -> output.Row:
    return {
        "name": declared.asset.name,
        "uri": declared.asset.uri,
        "producers": declared.producers,
        "consumers": declared.consumers,
        "problems": [cursor.problem for cursor in assets.failing_cursors(tx) if cursor.uri == declared.asset.uri],
    }


def _event_rows(tx: Transaction, events: list[assets.EventWithRun]) -> list[output.Row]:
    outcomes = assets.delivery_outcomes(tx, events, datetime.now(UTC))
    return [_event_row(event, run, outcomes[event.id]) for event, run in events]


def _event_row(event: AssetEvent, run: Run | None, outcomes: list[assets.Outcome]) -> output.Row:
    consumers, reasons = [], []
    for dag_id, status, detail, created, text in outcomes:
        consumers.append(f"{dag_id}: {status} {created.run_id if created else ''}".strip())
        if not created or detail:
            reasons.append(f"{dag_id}: {text}")
    return {
        "id": event.id,
        "timestamp": event.created_at,
        "partition_key": event.partition_key,
        "source": assets.describe_source(event, run),
        "consumers": consumers,
        "reasons": reasons,
    }
