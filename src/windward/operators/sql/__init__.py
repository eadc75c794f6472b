"""The built-in stand-ins for Airflow's common.sql, postgres, mysql and sqlite providers."""
