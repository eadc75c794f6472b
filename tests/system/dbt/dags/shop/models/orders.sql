{% set fault = env_var("SHOP_FAULT", "") %}
{% set first_try = env_var("AIRFLOW_CTX_TRY_NUMBER", "") == "1" %}
select id, customer, amount from {{ ref("raw_orders") }}
{% if fault == "model" or (fault == "first_try" and first_try) %} where no_such_column
{% elif fault == "test" %} union all select 1, 'Ada', 0
{% endif %}
