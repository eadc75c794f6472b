from datetime import UTC, datetime

from airflow.plugins_manager import AirflowPlugin
from airflow.sdk import BaseDeadlineReference, DeadlineReference, deadline_reference


@deadline_reference(DeadlineReference.TYPES.DAGRUN_QUEUED)
class ByRun(BaseDeadlineReference):
    required_kwargs = {"dag_id", "run_id"}

    def _evaluate_with(self, *, session, **kwargs):
        return {"late": datetime(2024, 1, 1, tzinfo=UTC), "early": datetime(2999, 1, 1, tzinfo=UTC)}.get(
            kwargs["run_id"]
        )


@deadline_reference
class LongAgo(BaseDeadlineReference):
    def _evaluate_with(self, *, session, **kwargs):
        return datetime(2024, 1, 1, tzinfo=UTC)


async def write_down(path, context=None):
    with open(path, "a") as notes:
        notes.write(context["dag_run"]["dag_run_id"])


class References(AirflowPlugin):
    name = "a3_references"
    deadline_references = [ByRun, LongAgo]
