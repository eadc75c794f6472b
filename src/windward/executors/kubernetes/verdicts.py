"""What the scheduler is told of a launch whose pod is in trouble."""

from windward.executors.base import News
from windward.executors.kubernetes.sightings import Sighting, Stage
from windward.model.failures import Failure
from windward.protocol.reports import Finished, Interrupted, NotStarted, Outcome

_MORE_MEMORY = "Give it more in its executor_config, or in the pod template."
_NO_START = "Its image needs windward[kubernetes] in the server's version, and a way to [api] base_url."


def failed(launch: str, failure: Failure) -> Finished:
    return Finished(launch=launch, outcome=Outcome.FAILED, failure=failure)


def of_unclaimed(launch: str, pod: Sighting) -> NotStarted | Interrupted | Finished | None:
    """None if it may still ask for its task."""
    match pod.stage:
        case Stage.REMOVED:
            return Interrupted(launch, f"its pod {pod.name} was removed ({pod.words})", planned=True)
        case Stage.OUT_OF_MEMORY:
            return _out_of_memory(launch, pod)
        case Stage.FAILED | Stage.EXITED:
            fix = _NO_START if pod.is_dead else ""
            said = f"its pod {pod.name} ended without asking for its task ({pod.words}). {fix}"
            return NotStarted(launch, Failure("PodFailed", said.removesuffix(". ")))
    return None


def of_claimed(launch: str, pod: Sighting) -> list[News]:
    """Nothing while its process may live: if it does, it reports, and if not, its lease runs out."""
    # One that exited well has reported, or is a second pod of that name, which found the launch taken.
    if not pod.is_dead or pod.stage is Stage.EXITED:
        return []
    lost = Interrupted(
        launch, f"its pod {pod.name} {'was removed' if pod.stage is Stage.REMOVED else 'died'} ({pod.words})"
    )
    # The second has an effect only if the task had its result already, and its callbacks were cut off.
    return [_out_of_memory(launch, pod), lost] if pod.stage is Stage.OUT_OF_MEMORY else [lost]


def _out_of_memory(launch: str, pod: Sighting) -> Finished:
    return failed(launch, Failure("OutOfMemory", f"its pod {pod.name} was killed: {pod.words}", fix=_MORE_MEMORY))
