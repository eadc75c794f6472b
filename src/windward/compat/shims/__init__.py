"""Small stand-ins for parts of Airflow that exist only because DAG files and providers import them."""
