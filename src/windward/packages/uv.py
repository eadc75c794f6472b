"""Find uv, and point it or pip at package indexes."""

import os
import shutil
import sysconfig

UV_DEFAULT_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
_UV_INDEX_VARIABLES = (*UV_DEFAULT_INDEX_VARIABLES, "UV_INDEX", "UV_EXTRA_INDEX_URL")


def find_uv() -> str | None:
    """Return the path of the uv program, if it is installed."""
    return shutil.which("uv") or shutil.which("uv", path=sysconfig.get_path("scripts"))


def index_environment(urls: list[str] | None, *, for_uv: bool) -> dict[str, str]:
    """Return the environment that points the installer at `urls`. Options would show their passwords in `ps`."""
    environment = dict(os.environ)
    if urls:
        names = ("UV_DEFAULT_INDEX", "UV_INDEX") if for_uv else ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL")
        environment = {name: value for name, value in environment.items() if name not in (*_UV_INDEX_VARIABLES, *names)}
        environment |= {name: url for name, url in zip(names, (urls[0], " ".join(urls[1:])), strict=True) if url}
    elif for_uv and environment.keys().isdisjoint(_UV_INDEX_VARIABLES):
        # Otherwise a private package's name would be looked up on the public index.
        for name in ("INDEX_URL", "EXTRA_INDEX_URL"):
            if url := environment.get(f"PIP_{name}"):
                environment[f"UV_{name}"] = url
    return environment
