import pytest
from airflow.sensors.bash import BashSensor

from windward import BashOperator
from windward.operators.standard.bash import SubprocessHook
from windward.protocol.fork_server import JOB_VARIABLE, OWNER_VARIABLE


@pytest.mark.parametrize(
    "run",
    [
        lambda command: BashOperator(task_id="a", bash_command=command, env={}).execute({}),
        lambda command: BashSensor(task_id="a", bash_command=command, env={}).poke({}),
        lambda command: SubprocessHook().run_command(["/bin/sh", "-c", command], env={}),
    ],
    ids=["operator", "sensor", "hook"],
)
def test_a_command_with_its_own_environment_can_still_be_found_after_a_crash(airflow3, monkeypatch, capsys, run):
    monkeypatch.setenv(OWNER_VARIABLE, "server")
    monkeypatch.setenv(JOB_VARIABLE, "job")
    monkeypatch.setenv("OUTER", "inherited")

    run(f'echo "${OWNER_VARIABLE},${JOB_VARIABLE},$OUTER"')

    assert "server,job," in capsys.readouterr().out.splitlines()
