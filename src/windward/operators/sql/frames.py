"""Query results as pandas or polars data frames."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from windward.operators.optional import required


def read_frame(kind: str, connection: Any, sql: str, parameters: Any, options: dict[str, Any]) -> Any:
    if kind == "polars":
        polars = required("polars", "A polars data frame")
        return polars.read_database(sql, connection, **_polars_parameters(connection, parameters), **options)
    if kind != "pandas":
        raise ValueError(f"df_type is {kind!r}. Use 'pandas' or 'polars'.")
    pandas = required("pandas", "A pandas data frame")
    with warnings.catch_warnings():
        # It warns of every driver but sqlite3, and reads from them all the same.
        warnings.filterwarnings("ignore", "pandas only supports SQLAlchemy")
        return pandas.read_sql(sql, connection, params=parameters, **options)


def read_frames(
    kind: str, connection: Any, sql: str, parameters: Any, size: int, options: dict[str, Any]
) -> Iterator[Any]:
    chunked = {"iter_batches": True, "batch_size": size} if kind == "polars" else {"chunksize": size}
    with contextlib.closing(read_frame(kind, connection, sql, parameters, options | chunked)) as frames:
        yield from frames


def _polars_parameters(connection: Any, parameters: Any) -> dict[str, Any]:
    # polars passes them on by name, and the drivers do not agree on it.
    names = {"psycopg2": "vars", "psycopg": "params", "pymysql": "args", "MySQLdb": "args"}
    name = names.get(type(connection).__module__.partition(".")[0], "parameters")
    return {} if parameters is None else {"execute_options": {name: parameters}}
