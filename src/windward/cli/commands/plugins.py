"""`windward plugins`: load each plugin, and list what it adds and what is skipped."""

import asyncio
import sys

import click

from windward import client
from windward.cli import options, output
from windward.cli.home import open_home
from windward.model.plugins import PluginInfo, PluginReport, PluginSource


@click.command(cls=options.Command)
@options.output
def plugins(fmt: str) -> None:
    """List the plugins, with the parts that they add and any that are skipped.

    It needs no server. The exit status is 1 if a plugin does not load.
    """
    with open_home() as home:
        reports = asyncio.run(client.inspect_plugins(home.store, home.settings))
    rows = []
    for source, report in reports.items():
        rows += [_row(source, report, plugin) for plugin in report.plugins]
        if report.error and not report.plugins:
            rows.append(_row(source, report, PluginInfo(name="")))
    output.print_rows(rows, fmt, ("name", "source", "adds", "note"))
    sys.exit(1 if any(report.error for report in reports.values()) else 0)


def _row(source: PluginSource, report: PluginReport, plugin: PluginInfo) -> output.Row:
    notes = [*plugin.skipped, report.error.with_location] if report.error else plugin.skipped
    adds = ", ".join(plugin.parts)
    return {"name": plugin.name, "source": str(source), "adds": adds, "note": " ".join(notes), **plugin.parts}
