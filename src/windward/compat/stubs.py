"""Type stubs for `airflow`, since a type checker cannot see the finder. The build puts them in the wheel."""

from collections.abc import Iterator

from windward.compat.table import aliases


def stub_files() -> Iterator[tuple[str, str]]:
    """Each file's path below the shim's folder, and its text."""
    for path, alias in aliases().items():
        lines = [f"from {module} import *" for module in alias.whole]
        for name, home in alias.names.items():
            lines.append(f"from {home.module} import {home.name} as {home.name}")
            lines += [f"{name} = {home.name}"] * (name != home.name)
        yield f"{path.replace('.', '/')}/__init__.pyi", "".join(f"{line}\n" for line in lines)
