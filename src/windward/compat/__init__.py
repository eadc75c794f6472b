"""Airflow compatibility: serve `import airflow` from our own objects."""
