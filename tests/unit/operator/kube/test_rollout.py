"""When a version becomes the good one, and when it is rolled back."""

from dataclasses import replace

import pytest

from quartet_operator.kube.objects import RenderContext
from quartet_operator.kube.pods import Images
from quartet_operator.kube.rollout import RolloutState, choose_version, pin_commits, review
from quartet_operator.spec.manifest import validate
from quartet_server.contract.report import ModelReport
from tests.unit.operator.kube.observations import FAILED, ROLLED_OUT, SPEC, deployments_of, healthy, report, status_of
from tests.unit.operator.specs import MODEL, resource

NEW_IMAGES = Images(cpu="cpu:2", cuda="cuda:2")
SERVING = status_of(healthy())
CRASHED = {"containerStatuses": [{"name": "main", "state": {"terminated": {"exitCode": 1, "message": "Bad build."}}}]}
UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": "No GPU."}]}


def deployments(state, **status):
    """The Deployments of the state's current version. They have rolled out, unless `status` says otherwise."""
    version = state.current
    return deployments_of(
        version.parsed_spec(), version.images, ROLLED_OUT | status, RenderContext(epoch=version.epoch)
    )


def pod_of(state, status=None):
    return deployments(state)[0]["spec"]["template"] | {"status": status or {}}


def reviewed(state, *pods_with_reports, age=60, **deployment_status):
    return review(state, 2, deployments(state, **deployment_status), pods_with_reports, SERVING, age)


GOOD = reviewed(choose_version(RolloutState(), SPEC, Images(), 1))
TRIAL = choose_version(GOOD, SPEC, NEW_IMAGES, 2)


def test_a_version_is_good_once_it_has_rolled_out():
    assert not GOOD.on_trial
    assert GOOD.required_models == []
    assert TRIAL.required_models == ["chat", "ears"]
    assert reviewed(TRIAL, updatedReplicas=0) == TRIAL
    assert reviewed(TRIAL, age=1) == TRIAL
    assert reviewed(TRIAL).good.images == NEW_IMAGES


def test_the_state_can_be_stored():
    assert RolloutState.model_validate_json(TRIAL.model_dump_json(exclude_defaults=True)) == TRIAL
    assert TRIAL.current.parsed_spec() == SPEC


@pytest.mark.parametrize(
    ("pods_with_reports", "status", "cause"),
    [
        ([(pod_of(TRIAL, CRASHED), None)], {}, "Bad build."),
        ([(pod_of(TRIAL), report("audio", FAILED))], {}, "No such repository."),
        ([], {"conditions": [{"type": "Progressing", "reason": "ProgressDeadlineExceeded"}]}, "rolloutTimeout"),
    ],
)
def test_a_bad_version_is_rolled_back_until_the_spec_or_the_images_change(pods_with_reports, status, cause):
    state = reviewed(TRIAL, *pods_with_reports, updatedReplicas=0, **status)
    assert cause in state.rejection.cause
    assert choose_version(state, SPEC, NEW_IMAGES, 2).current == GOOD.current
    after_a_new_spec = choose_version(state, SPEC, NEW_IMAGES, 3)
    after_new_images = choose_version(state, SPEC, replace(NEW_IMAGES, cpu="cpu:3"), 2)
    for retried in (after_a_new_spec, after_new_images):
        assert retried.on_trial
        assert retried.rejection is None


@pytest.mark.parametrize(
    "pod_with_report",
    [(pod_of(GOOD, CRASHED), None), (pod_of(GOOD), report("audio", FAILED)), (pod_of(TRIAL, UNSCHEDULABLE), None)],
)
def test_an_old_pods_failure_or_a_wait_for_a_node_rolls_nothing_back(pod_with_report):
    assert reviewed(TRIAL, pod_with_report, updatedReplicas=0) == TRIAL


def test_a_first_version_has_nothing_to_go_back_to():
    first = choose_version(RolloutState(), SPEC, NEW_IMAGES, 1)
    assert reviewed(first, (pod_of(first, CRASHED), None), updatedReplicas=0) == first


@pytest.mark.parametrize(
    ("models", "replaced"), [([MODEL | {"uri": "hf://org/chat@v2"}], True), ([MODEL, {"uri": "hf://org/more"}], False)]
)
def test_only_a_listed_models_new_uri_replaces_the_workers(models, replaced):
    before = choose_version(RolloutState(), validate(resource()).spec, Images(), 1)
    after = choose_version(before, validate(resource(models=models)).spec, Images(), 2)
    changed = [old["spec"] != new["spec"] for old, new in zip(deployments(before), deployments(after), strict=True)]
    assert changed == [replaced, False]


def test_the_first_commit_that_a_pod_finds_stands_for_all_until_the_model_goes():
    def reporting(commit):
        return [report("audio", ModelReport(state="ready", origin="org/ears@main", commit=commit))]

    state = pin_commits(GOOD, SPEC, reporting("first"))
    state = pin_commits(state, SPEC, reporting("later"))
    assert choose_version(state, SPEC, NEW_IMAGES, 2).commits == {"org/ears@main": "first"}

    without_the_model = validate(resource()).spec
    state = reviewed(choose_version(state, without_the_model, NEW_IMAGES, 2))
    assert choose_version(state, without_the_model, NEW_IMAGES, 2).commits == {}
