"""What a file that serves several versions of Airflow learns when it asks which one this is."""

from windward.compat.legacy import version

#: That of the `airflow.sdk` which came with `version`.
SDK_VERSION = "1.3.0"


def get_base_airflow_version_tuple() -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


AIRFLOW_V_3_0_PLUS, AIRFLOW_V_3_1_PLUS, AIRFLOW_V_3_2_PLUS, AIRFLOW_V_3_3_PLUS, AIRFLOW_V_3_4_PLUS = (
    get_base_airflow_version_tuple() >= (3, minor) for minor in range(5)
)
