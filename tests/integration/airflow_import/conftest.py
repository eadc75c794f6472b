import contextlib
import shutil

import pytest

from windward.airflow_import import importer
from windward.airflow_import.job import ImportOptions

from integration.airflow_import.recorded_homes import Home
from support.instance import WindwardInstance


class ImportCase:
    """A recorded Airflow home, and the Windward instance that it is imported into."""

    def __init__(self, airflow, windward):
        self.airflow, self.windward = airflow, windward

    def run(self, now=None, **options):
        """Run the import, by default at the time of the recording."""
        return importer.import_airflow(
            ImportOptions(home=self.airflow.path, **options), lambda _: True, now=now or self.airflow.now
        )

    def runs(self):
        """Return Windward's runs in the form that `Home.runs` gives Airflow's."""
        return {
            (run.dag_id, run.run_id): (run.logical_date, run.interval_start, run.interval_end, run.state)
            for dag_id in {dag_id for dag_id, _ in self.airflow.runs()}
            for run in self.windward.runs(dag_id)
        }


@pytest.fixture
def make_case(empty_home, tmp_path, monkeypatch):
    """A function that sets up an `ImportCase`. With `files=False` there is no DAG folder, which saves a second."""
    with contextlib.ExitStack() as stack:

        def make(name="2.11.2-sqlite", stage="first", *, files=True, **environment):
            airflow = Home(tmp_path / "airflow 집", name, stage)
            windward = stack.enter_context(WindwardInstance(tmp_path, folder=airflow.path / "dags", **environment))
            for variable, value in windward.environment.items():
                if variable.startswith("WINDWARD"):
                    monkeypatch.setenv(variable, value)
            if not files:
                shutil.rmtree(airflow.path / "dags")
            return ImportCase(airflow, windward)

        yield make
