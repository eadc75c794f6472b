operator: airflow.providers.standard.operators.bash.BashOperator
bash_command: echo orders {{ task.retries }}
retries: 4
