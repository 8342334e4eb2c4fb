import pytest

from quartet_server.contract.report import ModelReport, WorkerReport
from quartet_server.contract.roles import Role
from quartet_server.gateway.routing.policy import WorkerPod, availability, best, complete_version, eligible
from quartet_server.wire.affinity import PrefixHashes

DECODE = Role.DECODE
PREFILL = Role.PREFILL


def pod(stage=DECODE, state="ready", fingerprint="new", running=0, draining=False, awaits_room=False, **counts):
    model = ModelReport(state=state, fingerprint=fingerprint, running=running, error="No such repository.")
    model.awaits_room = awaits_room
    report = WorkerReport(pod="p", role=stage, stages=[stage], draining=draining, devices=[], models={"m": model})
    return WorkerPod("address", report, **counts)


@pytest.mark.parametrize(
    ("winner", "loser"),
    [
        (pod(running=1), pod(running=2)),
        (pod(running=2), pod(running=0, calls=3)),
        (pod(running=5, calls_at_report=5, calls=0), pod(running=1)),
        (pod(running=2, calls_at_report=2, calls=2), pod(running=3)),
        (pod(last_chosen=1), pod(last_chosen=2)),
        (pod(running=9), pod(draining=True)),
        (pod(running=9), pod(state="loading")),
        (pod(running=9), pod(fingerprint="old")),
        (pod(running=9), pod(PREFILL)),
        (pod(running=9), WorkerPod("silent")),
        (pod(running=9), pod(suspicions=1)),
        (pod(running=9), pod(state="evicted")),
        (pod(state="reloading", running=9), pod(state="evicted")),
        (pod(state="evicted"), pod(running=40)),
    ],
    ids=[
        "load",
        "sent",
        "ended",
        "counted once",
        "turns",
        "draining",
        "loading",
        "weights",
        "stage",
        "silent",
        "suspect",
        "resident",
        "one load",
        "overflow",
    ],
)
def test_the_least_loaded_eligible_pod_is_chosen(winner, loser):
    assert best(eligible([loser, winner], DECODE, "m", "new"), "m", PrefixHashes()) is winner


def test_in_a_rollout_the_version_that_has_every_stage_is_chosen():
    pods = [pod(fingerprint="new"), pod(fingerprint="old", running=9), pod(PREFILL, fingerprint="old")]
    assert complete_version(pods, "m", [DECODE, PREFILL]) == "old"


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        ([pod(), pod(PREFILL), pod(state="failed")], ("ready", None)),
        ([pod(state="draining"), pod(PREFILL)], ("reloading", None)),
        ([pod(awaits_room=True), pod(PREFILL)], ("reloading", None)),
        ([pod(state="draining"), pod(), pod(PREFILL)], ("ready", None)),
        ([pod(), pod(PREFILL, "evicted")], ("evicted", None)),
        ([pod(state="reloading"), pod(PREFILL, "evicted")], ("reloading", None)),
        ([pod(), pod(PREFILL, "loading"), pod(PREFILL, "failed")], ("loading", None)),
        ([pod(state="loading"), pod(PREFILL, "failed")], ("failed", "No such repository.")),
        ([pod(), pod(PREFILL, draining=True)], ("unavailable", "No pod runs the prefill stage.")),
        (
            [pod(), pod(PREFILL, fingerprint="old")],
            ("unavailable", "Its pods have loaded different weights or settings."),
        ),
    ],
)
def test_a_models_state_follows_from_its_stages(pods, expected):
    assert availability(pods, "m", [DECODE, PREFILL]) == expected
