"""The names that `[core] sensitive_var_conn_names` adds."""

import pytest

#: Too short to be searched for in text, so only its name can hide it.
SHORT = "z-q"
SETTINGS = {"WINDWARD__CORE__SENSITIVE_VAR_CONN_NAMES": "combination"}
FILES = {
    "safe.py": f"""
with DAG("safe", params={{"combination": "a-long-{SHORT}"}}):
    @task
    def crack(combination):
        return {{"combination": combination}}

    crack(combination="{SHORT}")
"""
}


@pytest.fixture(scope="module")
def run(finish):
    return finish("safe", "one", old_combination=SHORT)


@pytest.mark.parametrize(
    "path",
    [
        "dags/safe/details",
        "{run}",
        "{run}/taskInstances/crack",
        "{run}/taskInstances/crack/xcomEntries/return_value",
        "/dags/safe/docs",
        "/dags/safe/grid?run=one",
        "/dags/safe/grid?run=one&task=crack&tab=rendered",
        "/dags/safe/grid?run=one&task=crack&tab=xcom",
        "/dags/safe/xcom?run=one&task=crack&key=return_value",
    ],
)
def test_a_value_under_an_added_name_is_masked_in_the_api_and_on_pages(admin, run, path):
    text = admin.send("GET", path.format(run=run)).text

    assert "combination" in text
    assert SHORT not in text
