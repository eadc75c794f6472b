"""Version numbers."""

VERSION = "0.1.0"
#: The version that `import airflow` and the REST API report.
AIRFLOW_VERSION = "3.4.1"
#: The version of `airflow.sdk` in that release of Airflow.
TASK_SDK_VERSION = "1.4.1"
#: The version of the standard provider that the built-in operators follow.
STANDARD_PROVIDER_VERSION = "1.23.0"
#: The last release of Airflow 2, for packages that need to be told such a version.
AIRFLOW_2_VERSION = "2.11.2"
