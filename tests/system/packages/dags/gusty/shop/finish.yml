operator: airflow.providers.standard.operators.bash.BashOperator
bash_command: echo finished
trigger_rule: none_failed
