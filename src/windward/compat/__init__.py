"""Airflow compatibility: serve `import airflow` from our own objects, and detect which Airflow a file is for."""
