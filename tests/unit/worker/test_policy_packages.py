import pytest

from windward.worker.supervisor import policy_packages
from windward.worker.supervisor.policy_packages import PolicyPackages


@pytest.fixture
def install_something(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(folder)
    return lambda: (folder.rename(tmp_path / "old"), folder.mkdir())


def test_policies_that_have_loaded_are_not_skipped_until_the_packages_change(install_something):
    packages = PolicyPackages()
    packages.note_import("guard", None)

    assert not packages.note_fatal_import("guard", "It hangs.")
    assert packages.reason_to_skip("guard", may_retry=False) is None

    install_something()

    assert packages.note_fatal_import("guard", "It hangs.")
    assert packages.reason_to_skip("guard", may_retry=True) == "It hangs."


def test_one_job_with_a_time_limit_tries_a_skipped_package_again_after_an_installation(install_something):
    packages = PolicyPackages()
    packages.note_fatal_import("acme", "It hangs.")
    install_something()

    reasons = [packages.reason_to_skip("acme", may_retry=may_retry) for may_retry in (False, True, True)]

    assert reasons == ["It hangs.", None, "It hangs."]


def test_a_skipped_package_is_in_force_again_once_a_later_import_works(monkeypatch, caplog):
    packages = PolicyPackages()
    packages.note_fatal_import("acme", "It hangs.")
    monkeypatch.setattr(policy_packages, "RETRY_SECONDS", -1)

    assert packages.reason_to_skip("acme", may_retry=True) is None
    packages.note_import("acme", None)

    assert (packages.notices, packages.reason_to_skip("acme", may_retry=False)) == ({}, None)
    assert caplog.messages == [
        "The cluster policies in acme are skipped. It hangs.",
        "The cluster policies in acme are now in force.",
    ]
