"""Version numbers."""

VERSION = "0.1.0"
#: The version that `import airflow` and the REST API report.
AIRFLOW_VERSION = "3.3.0"
