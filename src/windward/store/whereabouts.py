"""A note in the home of which database its server uses, for commands that are run without the server's settings."""

from pathlib import Path

from windward.model.errors import WindwardError
from windward.settings import Settings
from windward.store.backends import FILE_NAME, Backend, Sqlite


def note(settings: Settings, backend: Backend) -> None:
    if isinstance(backend, Sqlite) and backend.path == settings.home / FILE_NAME:
        _path(settings).unlink(missing_ok=True)
    else:
        _path(settings).write_text(f"{backend}\n", "utf-8", "replace")


def elsewhere(settings: Settings) -> str | None:
    """Without its password."""
    try:
        return _path(settings).read_text("utf-8", "replace").strip() or "another database"
    except OSError:
        return None


def check_default_is_current(settings: Settings) -> None:
    if used := elsewhere(settings):
        raise WindwardError(
            f"The server of {settings.home} last used {used}, not {FILE_NAME}. Give that URL in "
            "WINDWARD__DATABASE__SQL_ALCHEMY_CONN, or for every command and task as [database] sql_alchemy_conn in "
            f"windward.cfg. To go back to {FILE_NAME}, delete {_path(settings)}."
        )


def _path(settings: Settings) -> Path:
    return settings.home / "database"
