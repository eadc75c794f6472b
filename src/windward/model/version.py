VERSION = "0.1.0"
#: What `import airflow` and the API report.
AIRFLOW_VERSION = "3.3.0"
