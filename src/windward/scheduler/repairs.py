"""Changes that people, or their tasks, make to runs."""

from windward.engine import clearing
from windward.protocol.commands import ResetRun
from windward.scheduler import tasks
from windward.scheduler.step import Step


def reset_run(step: Step, command: ResetRun) -> None:
    tasks.check_sender(step, command.launch)
    step.state.dag(command.dag_id)
    run = step.run_named(command.dag_id, command.run_id)
    clearing.clear(step.turn, run, list(run))
    step.state.active[command.dag_id][run.record.id] = run
    step.tend(command.dag_id)
