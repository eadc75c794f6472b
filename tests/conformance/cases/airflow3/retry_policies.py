"""A chain of retry policies, and a policy that reschedules a task without using a try."""

from datetime import datetime, timedelta

import probe
from airflow.sdk import (
    DAG,
    ChainRetryPolicy,
    ExceptionRetryPolicy,
    RetryAction,
    RetryDecision,
    RetryPolicy,
    RetryRule,
    task,
)

NOW = timedelta(0)
# With a shorter delay, Airflow can take the exit of one process for that of the next, and fail the task.
SOON = timedelta(seconds=6)


class Broken(RetryPolicy):
    def evaluate(self, exception, try_number, max_tries, context=None):
        raise RuntimeError("the policy is broken")


class Silent(RetryPolicy):
    def evaluate(self, exception, try_number, max_tries, context=None):
        return None


def on(exception, action, **options):
    return ExceptionRetryPolicy(rules=[RetryRule(exception=exception, action=action, **options)])


def refusal(make):
    try:
        make()
    except Exception as error:
        return type(error).__name__
    return None


CHAIN = ChainRetryPolicy([Broken(), Silent(), on(KeyError, RetryAction.FAIL), on(LookupError, RetryAction.RETRY)])
TWICE = on(OSError, RetryAction.RESCHEDULE, retry_delay=SOON, max_reschedules=2)
BRIEFLY = on(OSError, RetryAction.RESCHEDULE, retry_delay=SOON, reschedule_timeout=timedelta(seconds=1))

probe.parsed("decisions", [CHAIN.evaluate(error(), 1, 2).action.value for error in (KeyError, IndexError, OSError)])
probe.parsed(
    "refusals",
    [
        refusal(lambda: ChainRetryPolicy([])),
        refusal(lambda: ChainRetryPolicy(Broken())),
        refusal(lambda: ChainRetryPolicy([Broken])),
        refusal(lambda: ChainRetryPolicy(policy for policy in [Broken()])),
        refusal(RetryDecision.reschedule),
        refusal(lambda: RetryDecision.reschedule(max_reschedules=0)),
        refusal(lambda: RetryDecision.reschedule(reschedule_timeout=NOW)),
        refusal(lambda: RetryRule(exception=OSError, max_reschedules=1)),
        refusal(lambda: ExceptionRetryPolicy(rules=[], default=RetryAction.RESCHEDULE)),
    ],
)

with DAG("a3_retry_policies", start_date=datetime(2024, 1, 1), schedule="@once", default_args={"retry_delay": NOW}):

    def on_retry(context):
        probe.record(f"retry callback of {context['ti'].task_id}", context["ti"].try_number)

    @task(on_retry_callback=on_retry)
    def attempt(error, failures, ti=None, task_reschedule_count=None):
        probe.record(ti.task_id, [ti.try_number, task_reschedule_count, ti.xcom_pull(key="earlier")])
        ti.xcom_push("earlier", True)
        if probe.count(ti.task_id) <= failures:
            raise {"key": KeyError, "index": IndexError, "os": OSError}[error]

    attempt.override(task_id="chain_fails", retry_policy=CHAIN, retries=1)("key", 1)
    attempt.override(task_id="chain_retries", retry_policy=CHAIN, retries=1)("index", 1)
    attempt.override(task_id="recovers", retry_policy=TWICE)("os", 2)
    attempt.override(task_id="exhausted", retry_policy=TWICE, retries=1)("os", 99)
    attempt.override(task_id="timed_out", retry_policy=BRIEFLY, retries=1)("os", 99)
