# ---
# operator: airflow.providers.standard.operators.python.PythonOperator
# python_callable: count
# ---


def count():
    return {"orders": 3}
