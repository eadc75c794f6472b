from datetime import UTC, datetime, timedelta

import click
from msgspec.structs import asdict

from windward import auth
from windward.cli import home, options, output
from windward.model.access import TokenKind
from windward.store import auth as stored

command = options.Group("tokens", help="Manage the tokens with which scripts call the API.")


@command.command()
@click.option("-u", "--username", required=True, help="The token may do what this user may.")
@click.option("--name", default="", help="What it is for.")
@click.option("--days", type=click.IntRange(1, 36500), help="By default it lasts until it is revoked.")
def create(username: str, name: str, days: int | None) -> None:
    """Print a new token. It is not stored, so it cannot be shown again."""
    with home.opened() as here, here.registry() as registry:
        secret = registry.create_token(username, TokenKind.API, timedelta(days) if days else None, name)
    print(secret)


@command.command("list")
@click.option("-u", "--username", help="Only this user's.")
@options.form
def list_tokens(username: str | None, form: str) -> None:
    """List the tokens and logins that still work."""
    with home.opened() as here, here.read() as tx:
        found = stored.list_tokens(tx, datetime.now(UTC), username and auth.get_user(tx, username).username)
    rows = [asdict(each) | {"id": each.id[: auth.SHORT_ID_LENGTH]} for each in found]
    output.show(rows, form, if_empty="There are no tokens.")


@command.command()
@click.argument("token_id", metavar="ID")
def revoke(token_id: str) -> None:
    """Stop a token or a login from working, at once."""
    with home.opened() as here, here.registry() as registry:
        registry.revoke_token(token_id)
    print(f"Token {token_id} is revoked.")
