"""XCom backends in the styles of three Airflow versions. Each keeps values in files, and journals its calls."""

import json
import os
import pickle
import uuid
from pathlib import Path

from airflow.models.xcom import BaseXCom

PREFIX = "files://"
FOLDER = Path(os.environ["XCOM_FOLDER"])


def journal(line):
    with (FOLDER / "journal").open("a", encoding="utf-8") as file:
        file.write(f"{line}\n")


def write(value, about):
    name = f"{uuid.uuid4().hex}.pickle"
    (FOLDER / name).write_bytes(pickle.dumps(value))
    journal(f"store {about}")
    return PREFIX + name


def read(reference):
    if isinstance(reference, str) and reference.startswith(PREFIX):
        return pickle.loads((FOLDER / reference.removeprefix(PREFIX)).read_bytes())
    return reference


def delete(reference, key):
    (FOLDER / reference.removeprefix(PREFIX)).unlink()
    journal(f"purge {key}")


class Early(BaseXCom):
    """Before Airflow 2.3, a backend got only the value."""

    @staticmethod
    def serialize_value(value):
        return BaseXCom.serialize_value(write(value, "value"))

    @staticmethod
    def deserialize_value(result):
        return read(BaseXCom.deserialize_value(result))


class Two(BaseXCom):
    """Stores JSON as bytes, without the help of the base class."""

    @staticmethod
    def serialize_value(value, *, key=None, task_id=None, dag_id=None, run_id=None, map_index=None):
        return json.dumps(write(value, f"{task_id} {map_index} {key}")).encode()

    @staticmethod
    def deserialize_value(result):
        return read(json.loads(result.value.decode()))

    def orm_deserialize_value(self):
        return json.loads(self.value.decode())

    @staticmethod
    def purge(xcom, session):
        delete(xcom.value, xcom.key)
