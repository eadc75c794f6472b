sales:
  schedule: "0 3 * * *"
  tags: [shop]
  params: {currency: KRW}
  task_groups:
    - group_name: prepare
      tooltip: Gets the data
      dependencies: [start]
    - group_name: clean
      parent_group_name: prepare
      default_args: {retries: 3}
  tasks:
    - task_id: start
      operator: airflow.providers.standard.operators.empty.EmptyOperator
    - task_id: fetch
      operator: airflow.providers.standard.operators.bash.BashOperator
      bash_command: echo {{ ds }} {{ params.currency }} {{ task.owner }}
      task_group_name: prepare
    - task_id: trim
      operator: airflow.providers.standard.operators.bash.BashOperator
      bash_command: echo {{ task.retries }} {{ ti.xcom_pull('prepare.fetch') }}
      task_group_name: clean
      dependencies: [fetch]
    - task_id: regions
      operator: airflow.providers.standard.operators.python.PythonOperator
      python_callable: steps.regions
      dependencies: [prepare]
    - task_id: total
      operator: airflow.providers.standard.operators.python.PythonOperator
      python_callable: steps.total
      expand: {op_kwargs: regions.output}
      dependencies: [regions]
    - task_id: choose
      operator: airflow.providers.standard.operators.python.BranchPythonOperator
      python_callable: steps.choose
      dependencies: [total]
    - task_id: publish
      operator: airflow.providers.standard.operators.bash.BashOperator
      bash_command: echo published
      outlets:
        - {__type__: airflow.sdk.Asset, uri: "file:///shop/sales", name: sales}
      dependencies: [choose]
    - task_id: discard
      operator: airflow.providers.standard.operators.empty.EmptyOperator
      dependencies: [choose]

sums:
  schedule:
    - {__type__: airflow.sdk.Asset, uri: "file:///shop/sales", name: sales}
  tasks:
    - task_id: numbers
      decorator: airflow.sdk.task
      python_callable: steps.numbers
    - task_id: double
      decorator: airflow.sdk.task
      python_callable: steps.double
      expand: {number: +numbers}
    - task_id: add
      decorator: airflow.sdk.task
      python_callable: steps.add
      values: +double
