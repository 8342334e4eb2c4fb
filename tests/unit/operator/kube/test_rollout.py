from dataclasses import replace

import pytest

from quartet_operator.kube import rollout
from quartet_operator.kube.objects import Circumstances, desired_objects
from quartet_operator.kube.pods import Images
from quartet_operator.spec.manifest import validate
from quartet_server.contract.report import ModelReport
from tests.unit.operator.kube.test_status import FAILED, OWNER, SPEC, healthy, judge, report
from tests.unit.operator.specs import MODEL, resource

NEW = Images(cpu="cpu:2", cuda="cuda:2")
SERVING = judge(healthy())
CRASHED = {"containerStatuses": [{"name": "main", "state": {"terminated": {"exitCode": 1, "message": "Bad build."}}}]}
UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": "No GPU."}]}


def deployments(record, **status):
    spec, given = rollout.spec_of(record.current), Circumstances(epoch=record.current.epoch)
    found = [
        it for it in desired_objects(OWNER, spec, record.current.images, "token", given) if it["kind"] == "Deployment"
    ]
    counts = dict.fromkeys(("observedGeneration", "replicas", "updatedReplicas", "readyReplicas"), 1)
    return [it | {"metadata": it["metadata"] | {"generation": 1}, "status": counts | status} for it in found]


def pod_of(record, status=None):
    return deployments(record)[0]["spec"]["template"] | {"status": status or {}}


def reviewed(record, *readings, age=60, **status):
    return rollout.judge(record, 2, deployments(record, **status), readings, SERVING, age)


GOOD = reviewed(rollout.choose(rollout.Record(), SPEC, Images(), 1))
TRIAL = rollout.choose(GOOD, SPEC, NEW, 2)


def test_a_version_is_good_once_it_has_rolled_out_and_the_record_can_be_stored():
    assert (GOOD.on_trial, GOOD.required, TRIAL.required) == (False, [], ["chat", "ears"])
    assert reviewed(TRIAL, updatedReplicas=0) == reviewed(TRIAL, age=1) == TRIAL
    assert reviewed(TRIAL).good.images == NEW
    assert rollout.Record.model_validate_json(TRIAL.model_dump_json(exclude_defaults=True)) == TRIAL
    assert rollout.spec_of(TRIAL.current) == SPEC


@pytest.mark.parametrize(
    ("readings", "status", "cause"),
    [
        ([(pod_of(TRIAL, CRASHED), None)], {}, "Bad build."),
        ([(pod_of(TRIAL), report("audio", FAILED))], {}, "No such repository."),
        ([], {"conditions": [{"type": "Progressing", "reason": "ProgressDeadlineExceeded"}]}, "rolloutTimeout"),
    ],
)
def test_a_bad_version_gives_way_until_the_spec_or_the_images_change(readings, status, cause):
    record = reviewed(TRIAL, *readings, updatedReplicas=0, **status)
    assert cause in record.rejection.cause
    assert rollout.choose(record, SPEC, NEW, 2).current == GOOD.current
    for again in (rollout.choose(record, SPEC, NEW, 3), rollout.choose(record, SPEC, replace(NEW, cpu="cpu:3"), 2)):
        assert (again.on_trial, again.rejection) == (True, None)


@pytest.mark.parametrize(
    "reading",
    [(pod_of(GOOD, CRASHED), None), (pod_of(GOOD), report("audio", FAILED)), (pod_of(TRIAL, UNSCHEDULABLE), None)],
)
def test_an_old_pods_trouble_or_a_wait_for_a_node_rolls_nothing_back(reading):
    assert reviewed(TRIAL, reading, updatedReplicas=0) == TRIAL


def test_a_first_version_has_nothing_to_go_back_to():
    first = rollout.choose(rollout.Record(), SPEC, NEW, 1)
    assert reviewed(first, (pod_of(first, CRASHED), None), updatedReplicas=0) == first


@pytest.mark.parametrize(
    ("models", "replaced"), [([MODEL | {"uri": "hf://org/chat@v2"}], True), ([MODEL, {"uri": "hf://org/more"}], False)]
)
def test_only_a_listed_models_new_uri_replaces_the_workers(models, replaced):
    before = rollout.choose(rollout.Record(), validate(resource()).spec, Images(), 1)
    after = rollout.choose(before, validate(resource(models=models)).spec, Images(), 2)
    changed = [old["spec"] != new["spec"] for old, new in zip(deployments(before), deployments(after), strict=True)]
    assert changed == [replaced, False]


def test_the_first_commit_that_a_pod_finds_stands_for_all_until_the_model_goes():
    def found(commit):
        return [report("audio", ModelReport(state="ready", origin="org/ears@main", commit=commit))]

    record = rollout.pin(rollout.pin(GOOD, SPEC, found("first")), SPEC, found("later"))
    assert rollout.choose(record, SPEC, NEW, 2).commits == {"org/ears@main": "first"}
    without = validate(resource()).spec
    assert rollout.choose(reviewed(rollout.choose(record, without, NEW, 2)), without, NEW, 2).commits == {}
