"""`windward users`, `roles`, `tokens` and `audit`: who has access, and what they have changed."""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import click
from msgspec.structs import asdict

from windward import auth
from windward.cli import options, output
from windward.cli.home import open_home
from windward.model.access import ROLES, TokenKind, User
from windward.model.actors import COMMAND_LINE_SUFFIX
from windward.model.errors import WindwardError
from windward.queries import lookups
from windward.store import auth as auth_store

users = options.Group("users", help="Manage the users who can log in.")
roles = options.Group("roles", help="Manage custom roles, to which DAGs grant permissions with access_control.")
tokens = options.Group("tokens", help="Manage API tokens for scripts.")

username_option = click.option("-u", "--username", required=True)
role_option = click.option("-r", "--role", required=True)
role_names = click.argument("names", metavar="ROLE...", nargs=-1, required=True)
password_options = options.combine(
    click.option("-p", "--password", help="The password. If it is not given, you are prompted for it."),
    click.option("--use-random-password", "use_random", is_flag=True, help="Generate a password, and print it."),
)


@users.command("list")
@options.output
def list_users(fmt: str) -> None:
    """List the users."""
    fields = ("username", "roles", "email", "first_name", "last_name", "last_login")
    with open_home() as home, home.read() as tx:
        rows = [{name: getattr(user, name) for name in fields} for user in auth_store.list_users(tx)]
    output.print_rows(rows, fmt, if_empty="There are no users. The first `windward standalone` creates an admin.")


@users.command("create")
@username_option
@click.option("-r", "--role", "roles", required=True, multiple=True, help="Viewer, User, Op, Admin, or a custom role.")
@click.option("-e", "--email", default="")
@click.option("-f", "--firstname", "first_name", default="")
@click.option("-l", "--lastname", "last_name", default="")
@password_options
def create_user(password: str | None, use_random: bool, roles: tuple[str, ...], **names: str) -> None:
    """Create a user."""
    now = datetime.now(UTC)
    user = User(roles=list(dict.fromkeys(roles)), provisional=False, created_at=now, last_login=None, **names)
    password = _choose_password(password, use_random)
    hashed = auth.hash_password(password)
    with _user_manager() as manager:
        manager.create_user(user, hashed)
    shown = f" Password: {password}" if use_random else ""
    print(f"User {user.username} is created, as {', '.join(user.roles)}.{shown}")


@users.command("delete")
@username_option
def delete_user(username: str) -> None:
    """Delete a user. Their logins and tokens stop working immediately."""
    with _user_manager() as manager:
        manager.delete_user(username)
    print(f"User {username} is deleted.")


@users.command()
@username_option
@password_options
def reset_password(username: str, password: str | None, use_random: bool) -> None:
    """Set a user's password. Their logins and tokens stop working immediately."""
    password = _choose_password(password, use_random)
    hashed = auth.hash_password(password)
    with _user_manager() as manager:
        manager.set_password(username, hashed)
    shown = f" Password: {password}" if use_random else ""
    print(f"The password of {username} is set.{shown}")


@users.command()
@username_option
@role_option
def add_role(username: str, role: str) -> None:
    """Add a role to a user."""
    with _user_manager() as manager:
        manager.set_roles(username, [*auth.get_user(manager.tx, username).roles, role])
    print(f"User {username} has the role {role}.")


@users.command()
@username_option
@role_option
def remove_role(username: str, role: str) -> None:
    """Remove a role from a user."""
    with _user_manager() as manager:
        current = auth.get_user(manager.tx, username).roles
        if role not in current:
            raise WindwardError(f"User {username!r} has no role {role!r}, only: {', '.join(current) or 'none'}.")
        manager.set_roles(username, [name for name in current if name != role])
    print(f"User {username} no longer has the role {role}.")


@roles.command("list")
@options.output
def list_roles(fmt: str) -> None:
    """List the roles, and the DAGs whose access_control names them."""
    with open_home() as home, home.read() as tx:
        dags, names = lookups.current_dags(tx), auth.list_roles(tx)
    rows = []
    for name in names:
        dag_ids = [dag.dag_id for dag in dags if name in dag.spec.access_control]
        rows.append({"name": name, "built_in": name in ROLES, "dags": dag_ids})
    output.print_rows(rows, fmt)


@roles.command("create")
@role_names
def create_roles(names: tuple[str, ...]) -> None:
    """Create roles."""
    with _user_manager() as manager:
        created = [name for name in names if manager.create_role(name)]
    if created:
        print(f"Created: {', '.join(created)}.")
    for name in names:
        if name not in created:
            print(f"The role {name!r} already exists, and was not changed.")


@roles.command("delete")
@role_names
def delete_roles(names: tuple[str, ...]) -> None:
    """Delete roles, and remove them from their users."""
    with _user_manager() as manager:
        for name in names:
            manager.delete_role(name)
    print(f"Deleted: {', '.join(names)}.")


@tokens.command("create")
@click.option("-u", "--username", required=True, help="The user whose permissions the token has.")
@click.option("--name", default="", help="A label that says what the token is for.")
@click.option("--days", type=click.IntRange(1, 36500), help="Days until it expires. By default, it does not expire.")
def create_token(username: str, name: str, days: int | None) -> None:
    """Create a token and print it. Only its hash is stored, so it cannot be shown again."""
    with _user_manager() as manager:
        secret = manager.create_token(username, TokenKind.API, timedelta(days) if days else None, name)
    print(secret)


@tokens.command("list")
@click.option("-u", "--username", help="Only this user's tokens.")
@options.output
def list_tokens(username: str | None, fmt: str) -> None:
    """List the tokens and logins that have not expired."""
    with open_home() as home, home.read() as tx:
        valid = auth_store.list_tokens(tx, datetime.now(UTC), username and auth.get_user(tx, username).username)
    rows = [asdict(token) | {"id": token.id[: auth.SHORT_ID_LENGTH]} for token in valid]
    output.print_rows(rows, fmt, if_empty="There are no tokens.")


@tokens.command()
@click.argument("token_id", metavar="ID")
def revoke(token_id: str) -> None:
    """Revoke a token or a login. It stops working immediately."""
    with _user_manager() as manager:
        manager.revoke_token(token_id)
    print(f"Token {token_id} is revoked.")


@click.command(cls=options.Command)
@click.option("--dag-id", help="Only changes to this DAG.")
@click.option("--actor", help="Only changes by this user or task. `command line` matches every user of the CLI.")
@click.option("--search", "text", default="", help="Only entries with this text in their event or details.")
@click.option("--limit", type=click.IntRange(1, 100_000), default=50, help="How many entries to list. Default: 50.")
@options.output
def audit(dag_id: str | None, actor: str | None, text: str, limit: int, fmt: str) -> None:
    """List the audit log, newest first: what was changed, and by whom."""
    from windward.queries.listings import Op, Search, audit_entries

    search = Search(order=["-id"], limit=limit)
    if dag_id:
        search = search.where("dag_id", Op.EQUAL, dag_id)
    if actor and f"({actor})" == COMMAND_LINE_SUFFIX:
        search = search.where("owner", Op.LIKE, COMMAND_LINE_SUFFIX)
    elif actor:
        search = search.where("owner", Op.AMONG, [actor, f"{actor} {COMMAND_LINE_SUFFIX}", f"task {actor}"])
    with open_home() as home, home.read() as tx:
        entries = audit_entries(tx, search, text).rows
    output.print_rows([entry._asdict() for entry in entries], fmt, if_empty="Nothing has been changed yet.")


@contextlib.contextmanager
def _user_manager() -> Iterator[auth.UserManager]:
    """Open a write transaction for changing users, roles and tokens as the local user."""
    from windward.client import local_user

    with open_home() as home, home.store.write() as tx:
        yield auth.UserManager(tx, local_user(), datetime.now(UTC))


def _choose_password(password: str | None, use_random: bool) -> str:
    if use_random and password is not None:
        raise WindwardError("Give --password or --use-random-password, but not both.")
    if use_random:
        return auth.random_password()
    if password is None:
        return str(click.prompt("Password", hide_input=True, confirmation_prompt=True))
    return password
