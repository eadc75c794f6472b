"""Tell the user's own files from installed ones, and find where a DAG file's local imports are."""

import os
import sysconfig

from windward.sdk import runtime
from windward.sdk.parse_context import PACKAGE_DIR

_STANDARD_LIBRARY = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib")})


def is_library(path: str) -> bool:
    """Return whether the file belongs to an installed package. An editable install does not count."""
    return "/site-packages/" in path or "/dist-packages/" in path


def is_user_file(path: str) -> bool:
    """Return whether the file is the user's own: not Windward's, the standard library's or a package's."""
    return path.startswith(os.sep) and not is_library(path) and not path.startswith((PACKAGE_DIR, *_STANDARD_LIBRARY))


def search_path(dag_file: str) -> list[str]:
    """Return the folders that are searched for a DAG file's local imports, after all installed packages."""
    settings = runtime.settings()
    folder = str(settings.dags_folder)
    project = os.path.dirname(folder) if os.path.basename(folder) == "dags" else folder
    beside = (os.path.join(project, name) for name in ("dags", "config"))
    places = (
        folder,
        str(settings.plugins_folder),
        str(settings.config_folder),
        *beside,
        project,
        os.path.dirname(dag_file),
    )
    return list(filter(os.path.isdir, dict.fromkeys(places)))
