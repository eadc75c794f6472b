operator: airflow.providers.standard.operators.bash.BashOperator
bash_command: exit 99
dependencies: [orders]
