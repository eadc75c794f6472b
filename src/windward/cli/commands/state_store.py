"""`windward state-store`. It is apart from `db`, whose imports are slow."""

from datetime import UTC, datetime

from windward.cli import options
from windward.cli.home import open_home, send
from windward.protocol.commands import DropExpiredState
from windward.queries.formatting import pluralize
from windward.store import state_stores

group = options.Group("state-store", help="Clean up the state that tasks keep between attempts.")


@group.command()
@options.dry_run
def clean(dry_run: bool) -> None:
    """Delete the expired values. Until this is run, tasks can still read them."""
    if dry_run:
        with open_home() as home, home.read() as tx:
            count = state_stores.count_expired(tx, datetime.now(UTC))
    else:
        count = send(DropExpiredState())
    print(f"{'This would delete' if dry_run else 'Deleted'} {pluralize(count, 'expired value')}.")
