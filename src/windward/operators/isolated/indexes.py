"""The addresses of package indexes, and the logins in them."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote, unquote, urlsplit

from windward.sdk.connections import BaseHook, Connection
from windward.sdk.exceptions import AirflowException

_LOGIN = r"(?<=://)([^/\s]+)@"


class PackageIndexHook(BaseHook):
    conn_name_attr = "pi_conn_id"
    default_conn_name = "package_index_default"
    conn_type = "package_index"

    def __init__(self, pi_conn_id: str = default_conn_name, logger_name: str | None = None) -> None:
        super().__init__(logger_name)
        self.pi_conn_id = pi_conn_id

    def get_connection_url(self) -> str:
        return index_url(self.pi_conn_id)

    get_conn = get_connection_url


def index_url(conn_id: str) -> str:
    """The connection's host is the index's URL. A bare host is completed from the other fields."""
    connection = Connection.get(conn_id)
    if not (url := connection.host):
        raise AirflowException(f"Connection {conn_id!r} has no host. Set that to the URL of the package index.")
    parts = urlsplit(url if "://" in url else f"{'http' if connection.conn_type == 'http' else 'https'}://{url}")
    address = parts.netloc + (f":{connection.port}" if connection.port and not parts.port else "")
    if connection.login or connection.password:
        login = [connection.login or "", *filter(None, [connection.password])]
        address = f"{':'.join(quote(each, safe='') for each in login)}@{address.rpartition('@')[2]}"
    return parts._replace(netloc=address, path=parts.path or connection.schema or "").geturl()


def passwords_in(texts: Iterable[str]) -> Iterator[str]:
    """A login with no password is a token."""
    for login in re.findall(_LOGIN, "\n".join(texts)):
        user, _, password = login.partition(":")
        yield from (password or user, unquote(password or user))


def without_logins(text: str) -> str:
    return re.sub(_LOGIN, "", text)
