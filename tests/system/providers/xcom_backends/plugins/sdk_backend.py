"""An XCom backend in the style of Airflow 3, which stores plain data."""

from airflow.sdk.bases.xcom import BaseXCom
from file_backends import delete, read, write


class Three(BaseXCom):
    @staticmethod
    def serialize_value(value, *, key=None, task_id=None, dag_id=None, run_id=None, map_index=None):
        return write(value, f"{task_id} {map_index} {key}")

    @staticmethod
    def deserialize_value(result):
        return read(result.value)

    @classmethod
    def purge(cls, xcom, *args):
        delete(xcom.value, xcom.key)
