select 'beside the DAG'
