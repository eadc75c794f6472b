"""Answers `import airflow` with our own objects, and tells which Airflow a file was written for."""
