---
operator: airflow.providers.common.sql.operators.sql.SQLExecuteQueryOperator
conn_id: shop
dependencies: [count]
---
SELECT '{{ ds }}' AS day, 2 + 3 AS total
