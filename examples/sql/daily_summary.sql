SELECT count(*), min(celsius), max(celsius) FROM weather WHERE day = '{{ ds }}'
