operator: airflow.providers.standard.operators.bash.BashOperator
multi_task_spec:
  east: {bash_command: echo east}
  seoul: {bash_command: echo 서울}
