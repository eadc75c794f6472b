default_args:
  owner: data
  start_date: 2024-01-01
  retries: 1
