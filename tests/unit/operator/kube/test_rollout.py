"""When a version becomes the good one, and when it is rolled back."""

from dataclasses import replace

import pytest

from quartet_operator.kube.names import role_of
from quartet_operator.kube.objects import RenderContext
from quartet_operator.kube.pods import Images
from quartet_operator.kube.rollout import RolloutState, choose_version, keep_version, pin_commits, review, trial_of
from quartet_operator.kube.trial import TrialClock, TrialTimes
from quartet_operator.spec.manifest import validate
from quartet_server.contract.report import ModelReport
from tests.unit.operator.kube import observations
from tests.unit.operator.kube.observations import (
    FAILED,
    READY,
    ROLLED_OUT,
    SPEC,
    ago,
    deployments_of,
    event,
    gateway,
    healthy,
    report,
    status_of,
)
from tests.unit.operator.specs import MODEL, resource

TIMEOUT = 1800
NEW_IMAGES = Images(cpu="cpu:2", cuda="cuda:2")
SERVING = status_of(healthy())
UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": "No GPU."}]}
RATE_LIMITED = ModelReport(state="failed", error="429 Too Many Requests", error_is_passing=True)


def container(restarts=0, **state):
    return {"containerStatuses": [{"name": "main", "image": "cpu:2", "restartCount": restarts, "state": state}]}


def pull_error(message):
    return container(waiting={"reason": "ErrImagePull", "message": message})


def evicted(message):
    return container(terminated={"exitCode": 137}) | {"phase": "Failed", "reason": "Evicted", "message": message}


CRASHED = container(restarts=1, terminated={"exitCode": 1, "message": "Bad build."})


def deployments(state, at_zero=(), **status):
    """The Deployments of the state's current version. They have rolled out, unless `status` says otherwise."""
    version = state.current
    rendered = deployments_of(
        version.parsed_spec(), version.images, ROLLED_OUT | status, RenderContext(epoch=version.epoch)
    )
    for deployment in rendered:
        if role_of(deployment) in at_zero:
            deployment["spec"]["replicas"] = 0
            deployment["status"] = {"observedGeneration": 1}
    return rendered


def pod_of(state, status=None, role="audio", **options):
    [deployment] = [deployment for deployment in deployments(state) if role_of(deployment) == role]
    return observations.pod_of(deployment, **options, **status or {})


def trial(state, *pods_with_reports, events=(), **deployment_status):
    observation = healthy(
        generation=2,
        deployments=deployments(state, **deployment_status),
        pods=[pod for pod, _ in pods_with_reports],
        reports=[pod_report for _, pod_report in pods_with_reports if pod_report],
        events={"pod": events},
    )
    active = [(pod, pod_report) for pod, pod_report in pods_with_reports if pod["status"]["phase"] != "Failed"]
    return trial_of(state, observation, active)


def reviewed(state, *pods_with_reports, age=600, quiet=60, stalled=60, status=SERVING, **observed):
    return review(state, trial(state, *pods_with_reports, **observed), status, TrialTimes(age, quiet, stalled))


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
        ([], {"stalled": TIMEOUT}, "rolloutTimeout"),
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


def refusal(message, age=5):
    condition = {"type": "ReplicaFailure", "status": "True", "message": message, "lastTransitionTime": ago(age)}
    return {"conditions": [condition]}


def from_an_old_image(error):
    return report("audio", ModelReport.model_validate({"state": "failed", "error": error}))


@pytest.mark.parametrize(
    ("status", "pod_report", "observed", "words"),
    [
        (pull_error("rpc error: code = Unknown desc = 503 Service Unavailable"), None, {}, "503"),
        (pull_error("dial tcp: lookup registry: no such host"), None, {}, "no such host"),
        (container(terminated={"exitCode": 255}), None, {}, "code 255"),
        (UNSCHEDULABLE, None, {}, "No GPU."),
        ({}, None, {"events": [event("FailedAttachVolume", "Multi-Attach error", first=600)]}, "Multi-Attach"),
        ({}, None, refusal('pods "p" is forbidden: exceeded quota: gpus', age=600), "exceeded quota"),
        ({}, None, refusal('failed calling webhook "a.b": connection refused', age=600), "webhook"),
        (evicted("The node was low on resource: memory."), None, {}, "has not become ready"),
        ({}, report("audio", RATE_LIMITED), {}, "429"),
        ({}, from_an_old_image("hf://org/ears cannot be downloaded: HfHubHTTPError: 429"), {}, "429"),
    ],
)
def test_an_error_that_may_pass_is_given_until_the_deadline(status, pod_report, observed, words):
    pod = (pod_of(TRIAL, status, age=600), pod_report)
    assert reviewed(TRIAL, pod, stalled=TIMEOUT - 1, updatedReplicas=0, **observed) == TRIAL
    cause = reviewed(TRIAL, pod, stalled=TIMEOUT, updatedReplicas=0, **observed).rejection.cause
    assert "rolloutTimeout" in cause
    assert words in cause


@pytest.mark.parametrize(
    ("status", "pod_report", "observed", "words"),
    [
        (container(waiting={"reason": "InvalidImageName", "message": "bad reference"}), None, {}, "bad reference"),
        (container(terminated={"exitCode": 78, "message": "No GPU is visible."}), None, {}, "No GPU is visible."),
        (container(terminated={"exitCode": 137, "reason": "OOMKilled"}), None, {}, "memory"),
        ({}, None, refusal('pods "p" is forbidden: violates PodSecurity "restricted"'), "PodSecurity"),
        (evicted('Usage of EmptyDir volume "hub-cache" exceeds the limit "1Gi".'), None, {}, "hub-cache"),
        ({}, from_an_old_image("The hub has no hf://org/ears."), {}, "The hub has no"),
        ({}, from_an_old_image("It cannot be downloaded: the hub is not to be asked"), {}, "not to be asked"),
        ({}, report("audio", RATE_LIMITED.model_copy(update={"error_is_passing": False})), {}, "429"),
    ],
)
def test_a_lasting_error_is_rolled_back_at_once(status, pod_report, observed, words):
    state = reviewed(TRIAL, (pod_of(TRIAL, status), pod_report), age=6, stalled=0, updatedReplicas=0, **observed)
    assert words in state.rejection.cause


@pytest.mark.parametrize(("seconds", "is_rolled_back"), [(30, False), (90, True)])
def test_what_is_missing_is_given_a_short_while_to_arrive(seconds, is_rolled_back):
    no_tag = (pod_of(TRIAL, pull_error("registry/cpu:2: not found"), age=seconds), None)
    no_secret = [event("FailedMount", 'secret "api-kyes" not found', first=seconds)]
    no_account = refusal('pods "p" is forbidden: serviceaccount "sa" not found', age=seconds)
    states = [
        reviewed(TRIAL, no_tag, updatedReplicas=0),
        reviewed(TRIAL, (pod_of(TRIAL), None), events=no_secret, updatedReplicas=0),
        reviewed(TRIAL, updatedReplicas=0, **no_account),
    ]
    assert [state.rejection is not None for state in states] == [is_rolled_back] * 3


@pytest.mark.parametrize(("age", "is_rolled_back"), [(300, True), (3000, False)])
def test_three_evictions_end_a_trial_unless_an_earlier_try_left_them(age, is_rolled_back):
    status = evicted("The node was low on resource: ephemeral-storage.")
    pods = [(pod_of(TRIAL, status, name=name, age=age), None) for name in "abc"]
    assert (reviewed(TRIAL, *pods, updatedReplicas=0).rejection is not None) == is_rolled_back


def minute_of_rollback(downloads):
    """Reviews a new pod that gives these reports of a model, ten minutes apart. None means that it is kept."""
    clock = TrialClock(now=0)
    for step, model in enumerate(downloads, start=1):
        observed = trial(TRIAL, (pod_of(TRIAL), report("audio", model)), updatedReplicas=0)
        times = clock.read(observed.progress(), bool(observed.waits()), now=600 * step)
        if review(TRIAL, observed, SERVING, times).rejection:
            return 10 * step
    return None


def fetching(*byte_counts):
    return [ModelReport(state="loading", downloaded_bytes=count) for count in byte_counts]


@pytest.mark.parametrize(
    ("downloads", "minute"),
    [
        (fetching(1, 2, 3, 4, 5, 6, 7, 8), None),
        (fetching(1, 2, 3, 3, 3, 3, 3, 3), 60),
        (fetching(5, 1, 4, 2, 5, 1), 40),
        ([RATE_LIMITED.model_copy(update={"downloaded_bytes": count}) for count in range(8)], None),
        ([RATE_LIMITED] * 8, 40),
        ([ModelReport(state="loading", downloaded=share) for share in (1, 0.1, 0.2, 0.3, 0.4, 0.5)], None),
    ],
)
def test_the_deadline_counts_from_the_last_progress(downloads, minute):
    assert minute_of_rollback(downloads) == minute


def with_ears(**fields):
    ears = SPEC.models[1].model_copy(update=fields)
    return SPEC.model_copy(update={"models": [SPEC.models[0], ears]})


@pytest.mark.parametrize("model", [RATE_LIMITED, ModelReport(state="loading")])
def test_a_change_that_replaces_no_pod_is_not_good_until_its_models_have_loaded(model):
    state = choose_version(GOOD, with_ears(dtype="float16"), Images(), 2)
    assert reviewed(state, (pod_of(state), report("audio", model))) == state
    assert not reviewed(state, (pod_of(state), report("audio"))).on_trial


@pytest.mark.parametrize(("other", "is_rolled_back"), [(FAILED, True), (RATE_LIMITED, False), (READY, False)])
def test_models_with_new_names_are_rolled_back_only_if_none_of_them_loads(other, is_rolled_back):
    spec = validate(resource(models=[{"uri": "hf://org/caht"}, {"uri": "hf://org/other"}], audio={})).spec
    state = choose_version(GOOD, spec, Images(), 2)
    worker = report("audio").model_copy(update={"models": {"caht": FAILED, "other": other}})
    assert (reviewed(state, (pod_of(state), worker)).rejection is not None) == is_rolled_back


WORKERS = ("audio", "decode")
BAD_URI = reviewed(choose_version(GOOD, with_ears(uri="hf://org/eras"), Images(), 2), at_zero=WORKERS)


def test_a_version_stays_on_trial_with_no_deadline_until_its_roles_have_woken():
    assert BAD_URI.good == GOOD.good
    assert BAD_URI.required_models == ["chat", "ears"]  # so the gateway holds the request when the woken pod fails
    assert reviewed(BAD_URI, at_zero=WORKERS, stalled=10 * TIMEOUT) == BAD_URI

    woken = (pod_of(BAD_URI, role="decode"), report("decode", FAILED))
    rejected = reviewed(BAD_URI, woken, at_zero=["audio"], readyReplicas=0)
    assert choose_version(rejected, with_ears(uri="hf://org/eras"), Images(), 2).current == GOOD.current
    assert reviewed(BAD_URI).good == BAD_URI.current


def test_a_second_change_at_zero_still_goes_back_to_the_version_that_ran():
    assert choose_version(BAD_URI, with_ears(uri="hf://org/aers"), Images(), 3).good == GOOD.good


def test_a_template_that_breaks_when_a_worker_wakes_is_rolled_back():
    state = reviewed(choose_version(GOOD, with_ears(chat_template="{% for"), Images(), 2), at_zero=WORKERS)
    gateway_pod = pod_of(state, role="gateway")
    assert reviewed(state, (gateway_pod, gateway("asleep")), quiet=1).on_trial
    assert "Bad template." in reviewed(state, (gateway_pod, gateway("failed", error="Bad template."))).rejection.cause


def test_a_role_that_has_passed_the_trial_is_left_out_while_another_sleeps():
    state = reviewed(TRIAL, at_zero=["audio"])
    assert state.on_trial
    assert state.required_models == []
    assert reviewed(state, (pod_of(state, CRASHED, "decode"), None), at_zero=["audio"]) == state
    assert choose_version(state, with_ears(dtype="float16"), NEW_IMAGES, 3).good == TRIAL.current

    assert reviewed(state, readyReplicas=0).required_models == ["chat", "ears"]
    assert reviewed(state, (pod_of(state, CRASHED), None), readyReplicas=0).rejection


def test_a_change_that_a_sleeping_role_has_no_part_in_does_not_wait_for_it():
    gateways = SPEC.gateway.model_copy(update={"hold_timeout": "9m"})
    state = choose_version(GOOD, SPEC.model_copy(update={"gateway": gateways}), Images(), 2)
    assert state.on_trial
    assert not reviewed(state, at_zero=WORKERS).on_trial


def test_a_model_that_failed_does_not_count_as_served_once_its_role_sleeps():
    failing = status_of(healthy(reports=[report("audio", FAILED), gateway("failed")]))
    asleep = status_of(healthy(reports=[gateway("asleep")]))
    state = reviewed(GOOD, status=failing)
    assert reviewed(state, status=asleep, at_zero=["audio"]).good_models == ["chat"]
    assert reviewed(state).good_models == ["chat", "ears"]


def test_a_trial_that_fails_while_a_later_spec_cannot_be_applied_is_rolled_back_too():
    assert keep_version(TRIAL, suspended=False) == TRIAL
    rejected = reviewed(TRIAL, (pod_of(TRIAL, CRASHED), None), updatedReplicas=0)
    assert keep_version(rejected, suspended=False).current == GOOD.current


SUSPENDED_SPEC = SPEC.model_copy(update={"suspend": True})


def test_suspending_is_no_new_version_and_judges_nothing():
    suspended = choose_version(GOOD, SUSPENDED_SPEC, Images(), 2)
    assert not suspended.on_trial
    assert choose_version(suspended, SPEC, Images(), 3) == GOOD

    in_a_trial = choose_version(TRIAL, SUSPENDED_SPEC, NEW_IMAGES, 3)
    assert reviewed(in_a_trial) == in_a_trial
    assert reviewed(in_a_trial, (pod_of(TRIAL, CRASHED), None), updatedReplicas=0) == in_a_trial
    assert choose_version(in_a_trial, SPEC, NEW_IMAGES, 4) == TRIAL


def test_a_rejected_version_stays_so_through_a_suspension():
    state = reviewed(TRIAL, (pod_of(TRIAL, CRASHED), None), updatedReplicas=0)
    for spec, generation in [(SPEC, 2), (SUSPENDED_SPEC, 3), (SUSPENDED_SPEC, 3), (SPEC, 4), (SPEC, 4)]:
        state = choose_version(state, spec, NEW_IMAGES, generation)
        assert state.current == GOOD.current
        assert state.suspended == spec.suspend
