from datetime import datetime

from windward import timetables
from windward.model.schedules import Custom
from windward.model.states import RunType
from windward.sdk import dates
from windward.sdk.context import Context
from windward.sdk.skipping import BaseBranchOperator
from windward.sdk.timetables import DataInterval


class LatestOnlyOperator(BaseBranchOperator):
    """Skips its children in every scheduled run but the newest, as during a catch-up."""

    ui_color = "#e9ffdb"

    def choose_branch(self, context: Context) -> list[str]:
        run, schedule = context["dag_run"].info, self.dag.schedule_data
        if run.run_type is RunType.MANUAL or not run.interval_end:
            return sorted(self.downstream_task_ids)
        next_due: datetime | None = timetables.due_after(schedule, run.interval_end)
        if isinstance(schedule, Custom):
            covered = DataInterval(context["data_interval_start"], context["data_interval_end"])
            following = self.dag.next_dagrun_info(covered, restricted=False)
            next_due = following.run_after if following else None
        if next_due and next_due < dates.utcnow():
            self.log.info("This is not the latest run: the next fell due at %s.", next_due.isoformat())
            return []
        return sorted(self.downstream_task_ids)
