import pytest

from support.simulation import Simulation


@pytest.fixture
def sim(airflow2, tmp_path):
    simulation = Simulation(tmp_path, parallelism=4)
    yield simulation
    simulation.store.close()
    if simulation.scheduler.state:
        simulation.scheduler.state.validate()
