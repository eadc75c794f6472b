"""A simulated `task_instance_mutation_hook`, and its invariants."""

import json

from msgspec.structs import replace

from windward.model.reasons import Failure
from windward.model.spec import DEFAULT_POOL
from windward.protocol.jobs import MutatedInstance, MutationResult
from windward.worker.supervisor.supervisor import POLICY_TIMEOUT

from system.chaos.invariants import require
from system.chaos.random_dags import POOL
from system.chaos.snapshot import key_of


def pool_for(try_number):
    """Return the pool that the hook chooses. It differs from one try to the next, so that a stale answer shows."""
    return POOL if try_number % 2 else DEFAULT_POOL


def call(world, job):
    """Return the result of a runner's call of the hook. With faults it can hang, raise, or answer only in part."""
    if world.has_fault(0.08):
        return MutationResult(job=job, error=Failure(world.rng.choice([POLICY_TIMEOUT, "NoProcess"]), "on purpose"))
    count = world.rng.randint(1, len(job.instances)) if world.has_fault(0.2) else len(job.instances)
    answers, failures = [], {}
    for position, task in enumerate(job.instances[:count]):
        if world.has_fault(0.04):
            answers.append(None)
            failures[position] = Failure("ValueError", "on purpose")
        else:
            answers.append(MutatedInstance(replace(task.mutation, pool=pool_for(task.mutation.try_number))))
    return MutationResult(job=job, instances=answers, failures=failures)


def check(commit):
    for launch in commit.launches:
        task = commit.after.tasks[key_of(launch)]
        require(task.mutation, "the hook sees each try before it starts", task)
        mutation = json.loads(task.mutation)
        is_current = (mutation["try_number"], mutation["pool"]) == (task.try_number, pool_for(task.try_number))
        require(is_current, "the hook sees each try before it starts", task)
