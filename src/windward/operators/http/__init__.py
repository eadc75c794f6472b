"""The built-in stand-in for Airflow's HTTP provider."""
