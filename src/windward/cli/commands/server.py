from pathlib import Path

import click

from windward.cli import options, serving


@click.command("server", cls=options.Command)
@click.argument("folder", type=options.PATH, required=False)
@click.option("-p", "--port", type=click.IntRange(0, 65535), help="By default, 8080.")
def command(folder: Path | None, port: int | None) -> None:
    """Serve pages and workers, and schedule unless another server does. Several can share PostgreSQL or MySQL."""
    serving.serve(folder, port, alone=False)
