from airflow.plugins_manager import AirflowPlugin
from airflow.task.priority_strategy import PriorityWeightStrategy


class ByName(PriorityWeightStrategy):
    def get_weight(self, ti):
        return {"low": 1, "high": 30, "middle": 20}[ti.task_id] + ti.task.priority_weight


class Strategies(AirflowPlugin):
    name = "a2_strategies"
    priority_weight_strategies = [ByName]
