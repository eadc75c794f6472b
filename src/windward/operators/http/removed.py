"""The operator that Airflow's HTTP provider has dropped."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from windward.operators.http.operators import HttpOperator
else:  # Use Airflow's path, which gives an installed provider's class if there is one.
    from airflow.providers.http.operators.http import HttpOperator


class SimpleHttpOperator(HttpOperator):
    """The former name of HttpOperator, which Airflow's provider has dropped."""
