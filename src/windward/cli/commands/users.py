from datetime import UTC, datetime

import click

from windward import auth
from windward.auth import random_password
from windward.cli import home, options, output
from windward.model.access import User
from windward.model.errors import WindwardError
from windward.store import auth as stored

command = options.Group("users", help="Manage who can log in.")

username = click.option("-u", "--username", required=True)
role = click.option("-r", "--role", required=True)
password = options.together(
    click.option("-p", "--password", help="Without it, you are asked."),
    click.option("--use-random-password", "at_random", is_flag=True, help="Make one up, and print it."),
)


@command.command("list")
@options.form
def list_users(form: str) -> None:
    """List the users."""
    with home.opened() as here, here.read() as tx:
        fields = ("username", "roles", "email", "first_name", "last_name", "last_login")
        found = [{name: getattr(each, name) for name in fields} for each in stored.list_users(tx)]
    output.show(found, form, if_empty="There are no users. The first `windward standalone` makes an admin.")


@command.command()
@username
@click.option("-r", "--role", "roles", required=True, multiple=True, help="Viewer, User, Op, Admin, or one of yours.")
@click.option("-e", "--email", default="")
@click.option("-f", "--firstname", "first_name", default="")
@click.option("-l", "--lastname", "last_name", default="")
@password
def create(password: str | None, at_random: bool, roles: tuple[str, ...], **names: str) -> None:
    """Create a user."""
    new = User(
        roles=list(dict.fromkeys(roles)), provisional=False, created_at=datetime.now(UTC), last_login=None, **names
    )
    chosen = _chosen(password, at_random)
    hashed = auth.hash_password(chosen)
    with home.opened() as here, here.registry() as registry:
        registry.create_user(new, hashed)
    print(f"User {new.username} is created, as {', '.join(new.roles)}." + f" Password: {chosen}" * at_random)


@command.command()
@username
def delete(username: str) -> None:
    """Delete a user, whose logins and tokens stop working at once."""
    with home.opened() as here, here.registry() as registry:
        registry.delete_user(username)
    print(f"User {username} is deleted.")


@command.command()
@username
@password
def reset_password(username: str, password: str | None, at_random: bool) -> None:
    """Set a password. The user's logins and tokens stop working at once."""
    chosen = _chosen(password, at_random)
    hashed = auth.hash_password(chosen)
    with home.opened() as here, here.registry() as registry:
        registry.set_password(username, hashed)
    print(f"The password of {username} is set." + f" Password: {chosen}" * at_random)


@command.command()
@username
@role
def add_role(username: str, role: str) -> None:
    """Give a user one more role."""
    with home.opened() as here, here.registry() as registry:
        registry.set_roles(username, [*auth.get_user(registry.tx, username).roles, role])
    print(f"User {username} has the role {role}.")


@command.command()
@username
@role
def remove_role(username: str, role: str) -> None:
    """Take a role from a user."""
    with home.opened() as here, here.registry() as registry:
        if role not in (had := auth.get_user(registry.tx, username).roles):
            raise WindwardError(f"User {username!r} has no role {role!r}, only: {', '.join(had) or 'none'}.")
        registry.set_roles(username, [each for each in had if each != role])
    print(f"User {username} no longer has the role {role}.")


def _chosen(password: str | None, at_random: bool) -> str:
    if at_random and password is not None:
        raise WindwardError("Give --password or --use-random-password, but not both.")
    if password is not None:
        return password
    return random_password() if at_random else str(click.prompt("Password", hide_input=True, confirmation_prompt=True))
