operator: airflow.providers.standard.operators.bash.BashOperator
bash_command: echo {{ ds }} {{ task.owner }}
