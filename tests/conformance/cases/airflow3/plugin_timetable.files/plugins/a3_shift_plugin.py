"""The plugin behind the plugin_timetable case."""

from datetime import timedelta

import pendulum
from airflow.plugins_manager import AirflowPlugin
from airflow.timetables.base import DagRunInfo, DataInterval, Timetable


class EveryFewDays(Timetable):
    """An eight-hour shift every few days."""

    def __init__(self, days):
        self.days = days

    def serialize(self):
        return {"days": self.days}

    @classmethod
    def deserialize(cls, data):
        return cls(data["days"])

    def infer_manual_data_interval(self, *, run_after):
        return DataInterval(pendulum.datetime(2024, 1, 20), pendulum.datetime(2024, 1, 21))

    def next_dagrun_info(self, *, last_automated_data_interval, restriction):
        last = last_automated_data_interval
        start = last.start + timedelta(days=self.days) if last else restriction.earliest
        if start is None or (restriction.latest and start > restriction.latest):
            return None
        return DagRunInfo.interval(start=start, end=start + timedelta(hours=8))


def shout(text):
    return text.upper()


class Shifts(AirflowPlugin):
    name = "a3_shifts"
    timetables = (EveryFewDays,)
    macros = (shout,)
