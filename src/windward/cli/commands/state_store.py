from datetime import UTC, datetime

from windward.cli import home, options
from windward.protocol.commands import DropExpiredState
from windward.queries import formatting
from windward.store import state_stores

command = options.Group("state-store", help="Clean up what tasks have kept between their attempts.")


@command.command()
@options.dry_run
def clean(dry_run: bool) -> None:
    """Delete the values whose retention is over. Until then, tasks can still read them."""
    with home.opened() as here:
        if dry_run:
            with here.read() as tx:
                count = state_stores.count_expired(tx, datetime.now(UTC))
        else:
            count = here.send(DropExpiredState())
    print(f"{'This would delete' if dry_run else 'Deleted'} {formatting.pluralize(count, 'expired value')}.")
