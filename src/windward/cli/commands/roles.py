import click

from windward import auth
from windward.cli import home, options, output
from windward.model.access import ROLES
from windward.queries import lookups

command = options.Group("roles", help="Manage roles of your own, to which DAGs give rights with access_control.")

names = click.argument("names", metavar="ROLE...", nargs=-1, required=True)


@command.command("list")
@options.form
def list_roles(form: str) -> None:
    """List the roles, each with the DAGs that name it."""
    with home.opened() as here, here.read() as tx:
        dags = lookups.current_dags(tx)
        found = [
            {
                "name": name,
                "built_in": name in ROLES,
                "dags": [dag.dag_id for dag in dags if name in dag.spec.access_control],
            }
            for name in auth.list_roles(tx)
        ]
    output.show(found, form)


@command.command()
@names
def create(names: tuple[str, ...]) -> None:
    """Create roles."""
    with home.opened() as here, here.registry() as registry:
        created = [name for name in names if registry.create_role(name)]
    if created:
        print(f"Created: {', '.join(created)}.")
    for name in names:
        if name not in created:
            print(f"There is already a role {name!r}, which is left as it is.")


@command.command()
@names
def delete(names: tuple[str, ...]) -> None:
    """Delete roles, and take them from their users."""
    with home.opened() as here, here.registry() as registry:
        for name in names:
            registry.delete_role(name)
    print(f"Deleted: {', '.join(names)}.")
