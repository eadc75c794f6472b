from pathlib import Path

import click

from windward.cli import options, serving


@click.command("standalone", cls=options.Command)
@click.argument("folder", type=options.PATH, required=False)
@click.option("-p", "--port", type=click.IntRange(0, 65535), help="By default, 8080.")
def command(folder: Path | None, port: int | None) -> None:
    """Schedule and run the DAGs of a folder, until it is stopped. Later commands remember the folder."""
    serving.serve(folder, port, alone=True)
