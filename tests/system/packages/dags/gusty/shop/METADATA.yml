schedule: "0 3 * * *"
catchup: false
tags: [shop]
default_args:
  owner: data
  start_date: !datetime [2024, 1, 1]
  retries: 1
  retry_delay: !timedelta "seconds: 5"
root_tasks: [start]
leaf_tasks: [finish]
