"""Send email: the built-in stand-in for Airflow's SMTP provider and `airflow.utils.email`."""
