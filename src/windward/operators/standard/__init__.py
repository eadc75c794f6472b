"""The operators, sensors and triggers of Airflow's standard provider."""
