from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from windward.operators.http.operators import HttpOperator
else:  # By its public path, so that it is an installed provider's if there is one.
    from airflow.providers.http.operators.http import HttpOperator


class SimpleHttpOperator(HttpOperator):
    """The former name of HttpOperator, which Airflow's provider has dropped."""
