"""`windward import-airflow`: reads an Airflow home and its database, and never writes to either."""
