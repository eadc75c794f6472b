default:
  catchup: false
  default_args:
    owner: data
    start_date: 2024-01-01
    retries: 1
    retry_delay_sec: 5

sales:
  schedule_interval: "0 3 * * *"
  tags: [shop]
  params: {currency: KRW}
  task_groups:
    prepare:
      tooltip: Gets the data
      dependencies: [start]
    clean:
      parent_group_name: prepare
      default_args: {retries: 3}
  tasks:
    start:
      operator: airflow.operators.dummy.DummyOperator
    fetch:
      operator: airflow.operators.bash.BashOperator
      bash_command: echo {{ next_ds }} {{ params.currency }} {{ task.owner }}
      task_group_name: prepare
    trim:
      operator: airflow.operators.bash.BashOperator
      bash_command: echo {{ task.retries }} {{ ti.xcom_pull('prepare.fetch') }}
      task_group_name: clean
      dependencies: [fetch]
    regions:
      operator: airflow.operators.python.PythonOperator
      python_callable: !!python/name:steps.regions
      dependencies: [prepare]
    total:
      operator: airflow.operators.python.PythonOperator
      python_callable: !!python/name:steps.total
      expand: {op_kwargs: regions.output}
      dependencies: [regions]
    choose:
      operator: airflow.operators.python.BranchPythonOperator
      python_callable: !!python/name:steps.choose
      dependencies: [total]
    publish:
      operator: airflow.operators.bash.BashOperator
      bash_command: echo published
      outlets: ["file:///shop/sales"]
      dependencies: [choose]
    discard:
      operator: airflow.operators.empty.EmptyOperator
      dependencies: [choose]

sums:
  schedule: ["file:///shop/sales"]
  tasks:
    numbers:
      decorator: airflow.decorators.task
      python_callable: steps.numbers
    double:
      decorator: airflow.decorators.task
      python_callable: steps.double
      expand: {number: +numbers}
    add:
      decorator: airflow.decorators.task
      python_callable: steps.add
      values: +double
