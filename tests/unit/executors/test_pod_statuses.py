import pytest

from windward.executors.kubernetes import pods
from windward.executors.kubernetes.pods import PodStage, pod_status_from
from windward.protocol.reports import Finished, Interrupted, NotStarted


def seen(phase, base=None, *, terminating=False, sidecar=None, init=None, **status):
    states = [{"name": name, "state": state} for name, state in (("base", base), ("proxy", sidecar)) if state]
    status |= {"phase": phase, "containerStatuses": states}
    status |= {"initContainerStatuses": [{"name": "setup", "state": init}]} if init else {}
    metadata = {"name": "p"} | ({"deletionTimestamp": "2024-05-06T00:00:00Z"} if terminating else {})
    return pod_status_from({"metadata": metadata, "spec": {"nodeName": "n", "containers": []}, "status": status})


def ended(code, reason="Error", **more):
    return {"terminated": {"exitCode": code, "reason": reason, **more}}


def waiting(reason, message=""):
    return {"waiting": {"reason": reason, "message": message}}


def disrupted(reason):
    return [{"type": "DisruptionTarget", "status": "True", "reason": reason}]


RUNNING, UNKNOWN = {"running": {}}, ended(137, "ContainerStatusUnknown")


@pytest.mark.parametrize(
    ("pod", "stage", "words"),
    [
        (seen("Pending"), PodStage.WAITING, "Pending"),
        (seen("Pending", waiting("ContainerCreating")), PodStage.WAITING, "ContainerCreating"),
        (seen("Unknown", RUNNING), PodStage.WAITING, "its node n does not answer"),
        (seen("Pending", waiting("ErrImagePull", "not\nfound")), PodStage.STUCK, "ErrImagePull: not found"),
        (seen("Pending", waiting("InvalidImageName")), PodStage.STUCK, "InvalidImageName"),
        (seen("Pending", waiting("CreateContainerConfigError")), PodStage.STUCK, "CreateContainerConfigError"),
        (seen("Pending", waiting("PodInitializing"), init=waiting("ErrImagePull")), PodStage.STUCK, "ErrImagePull"),
        (
            seen("Failed", waiting("PodInitializing"), init=ended(2)),
            PodStage.FAILED,
            "init container setup: exit status 2",
        ),
        (seen("Failed", reason="OutOfcpu", message="No room"), PodStage.FAILED, "OutOfcpu: No room"),
        (seen("Failed", ended(137), reason="DeadlineExceeded"), PodStage.FAILED, "DeadlineExceeded"),
        (seen("Failed", ended(1, message="a\nb\n")), PodStage.FAILED, "exit status 1: a b"),
        (seen("Pending", terminating=True, conditions=disrupted("Preempted")), PodStage.REMOVED, "Preempted"),
    ],
)
def test_a_status_is_reported_with_the_clusters_message(pod, stage, words):
    assert (pod.stage, pod.detail) == (stage, words)


@pytest.mark.parametrize(
    "pod",
    [
        seen("Running", RUNNING, terminating=True),
        seen("Unknown", RUNNING),
        seen("Failed", RUNNING, conditions=disrupted("DeletionByPodGC")),
        seen("Failed", UNKNOWN),
        seen("Running", RUNNING, sidecar=ended(137, "OOMKilled")),
        seen("Succeeded", ended(0, "Completed")),
    ],
)
def test_a_lease_is_left_alone_while_its_process_may_live(pod):
    assert pods.reports_for_claimed("launch", pod) == []


@pytest.mark.parametrize(
    ("pod", "claimed", "unclaimed"),
    [
        (seen("Failed", ended(137, "OOMKilled")), [Finished, Interrupted], Finished),
        (seen("Failed", UNKNOWN, reason="Evicted"), [Interrupted], Interrupted),
        (seen("Failed", ended(137), terminating=True), [Interrupted], Interrupted),
        (seen("Running", ended(1), sidecar=RUNNING), [Interrupted], NotStarted),
        (seen("Succeeded", ended(0, "Completed")), [], NotStarted),
        (seen("Running", RUNNING), [], type(None)),
    ],
)
def test_what_the_end_of_a_pod_costs_depends_on_whether_it_had_its_task(pod, claimed, unclaimed):
    assert [type(each) for each in pods.reports_for_claimed("launch", pod)] == claimed
    assert type(pods.report_for_unclaimed("launch", pod)) is unclaimed


def test_a_sidecar_that_outlives_the_task_keeps_its_pod_from_being_idle():
    assert not seen("Running", ended(0), sidecar=RUNNING).is_idle
    assert seen("Running", ended(0), sidecar=ended(0)).is_idle
