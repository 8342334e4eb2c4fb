"""Aliases and adapters in the operator: their checks, their keys, and their status."""

import base64
import json
from dataclasses import replace

import pytest

from quartet_operator.health import GatewayView
from quartet_operator.kube.objects import RenderContext
from quartet_operator.kube.target_keys import key_in
from quartet_operator.spec.manifest import validate
from quartet_operator.spec.rules import SpecError
from quartet_server.contract.report import AdapterReport, ModelReport
from tests.unit.operator.kube.observations import gateway, healthy, report, status_of
from tests.unit.operator.kube.rendering import pod_template, render
from tests.unit.operator.kube.test_objects import settings
from tests.unit.operator.specs import MODEL, alias, resource

REMOTE = {"model": "chat", "deployment": "stable", "keySecret": "stable-key"}
LEGAL = {"name": "legal", "uri": "hf://org/legal"}


def test_a_canary_and_its_key_reach_the_gateway_and_change_no_pod():
    context = RenderContext(target_keys={"stable-key": "secret"})
    models = [MODEL | {"adapters": [LEGAL]}]
    objects = render(models=models, aliases=[alias({"model": "legal", "weight": 9}, REMOTE)], context=context)
    local, remote = settings(objects, "gateway").aliases["default"]
    assert (local.model, local.weight, local.url) == ("legal", 9, None)
    assert remote.url == "http://stable.team.svc"
    stored = objects.pop("Secret/demo-worker-token")["data"]["target-keys"]
    assert json.loads(base64.b64decode(stored)) == {"stable-key": "secret"}
    assert '"secret"}' not in json.dumps(objects)
    for role in ("gateway", "decode"):
        assert pod_template(objects, role) == pod_template(render(), role)


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        ({"aliases": [alias({"model": "typo"})]}, r'to\[0\].model: this resource has no model or adapter "typo"'),
        ({"aliases": [alias({"model": "b"}, name="a"), alias({"model": "a"}, name="b")]}, "could form a loop"),
        ({"aliases": [alias({"model": "chat", "deployment": "demo"})]}, "deployment: this is the resource itself"),
        ({"aliases": [alias(REMOTE, REMOTE | {"weight": 2})]}, "listed twice"),
        ({"models": [MODEL | {"adapters": [LEGAL, LEGAL]}]}, r"adapters\[1\].name: another model or adapter"),
        ({"models": [MODEL | {"adapters": [LEGAL | {"name": "chat"}]}]}, "another model or adapter"),
    ],
)
def test_a_name_that_cannot_be_right_is_refused_with_its_field(spec, problem):
    with pytest.raises(SpecError, match=problem):
        render(**spec)


def secret(**entries):
    return {"data": {name: base64.b64encode(text.encode()).decode() for name, text in entries.items()}}


@pytest.mark.parametrize(
    "found",
    [secret(any="key"), secret(any="\ufeff# A comment\r\nkey\r\nspare\r\n"), secret(another="no", demo="key\n")],
)
def test_the_key_is_the_first_of_the_only_entry_or_of_the_resources_own(found):
    assert key_in(found, "demo") == "key"


@pytest.mark.parametrize(
    ("found", "fault"),
    [(None, "does not exist"), ({}, "one entry"), (secret(a="1", b="2"), 'named "demo"'), (secret(a="\n"), "no key")],
)
def test_a_secret_that_gives_no_key_says_why(found, fault):
    with pytest.raises(ValueError, match=fault):
        key_in(found, "demo")


def with_alias(local_state, remote_state, **changes):
    spec = healthy().spec.model_copy(
        update={"aliases": validate(resource(aliases=[alias({"model": "chat"}, REMOTE)])).spec.aliases}
    )
    targets = [
        {"name": "chat", "weight": 1, "state": local_state},
        {"name": "stable/chat", "weight": 1, "state": remote_state, "error": "It is gone."},
    ]
    view = GatewayView.model_validate(gateway().model_dump() | {"aliases": {"default": targets}})
    return status_of(healthy(spec=spec, reports=[report("audio"), view], **changes))


@pytest.mark.parametrize(
    ("local_state", "remote_state", "state", "message"),
    [
        ("ready", "loading", "Ready", None),
        ("loading", "loading", "Pending", None),
        ("ready", "failed", "Ready", "It is gone."),
        ("loading", "failed", "Failed", "It is gone."),
    ],
)
def test_an_alias_is_ready_while_one_target_is_and_its_failure_leaves_the_resource_ready(
    local_state, remote_state, state, message
):
    status = with_alias(local_state, remote_state)
    assert [(each.state, each.message) for each in status.aliases] == [(state, message)]
    assert status.condition("Degraded").reason == ("AliasFailed" if message else "AsExpected")
    assert status.holds("Ready")


def test_a_missing_secret_is_named_in_the_status():
    status = with_alias("ready", "loading", key_faults={"stable-key": "It does not exist.", "unused": "No."})
    assert status.condition("Degraded").message == 'Alias "default": It does not exist.'


def test_a_failed_adapter_shows_beside_a_ready_one_and_leaves_its_model_ready():
    adapters = {"legal": AdapterReport(state="ready"), "wrong": AdapterReport(state="failed", error="It uses DoRA.")}
    view = gateway()
    view.models["chat"].adapters = {
        name: view.models["chat"].model_copy(update={"state": each.state}) for name, each in adapters.items()
    }
    reports = [report("decode", chat=ModelReport(state="ready", adapters=adapters)), view]
    status = status_of(replace(healthy(reports=reports), commits={"legal": "abc"}))
    legal, wrong = status.models[0].adapters
    assert (legal.state, legal.commit) == ("Ready", "abc")
    assert (wrong.state, wrong.message) == ("Failed", "decode: It uses DoRA.")
    assert status.models[0].state == "Ready"
    assert status.condition("Degraded").reason == "AdapterFailed"
