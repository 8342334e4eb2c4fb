"""The objects that a spec renders to, and the settings files in them."""

from itertools import combinations

import pytest

from quartet_operator.kube.objects import RenderContext
from quartet_operator.spec.rules import SpecError
from quartet_server.contract.settings import GatewaySettings, WorkerSettings
from tests.unit.operator.kube.rendering import ALL_ROLES, pod_template, render
from tests.unit.operator.specs import MODEL


def settings(objects, role):
    """The settings file that the role's pods mount."""
    kind = GatewaySettings if role == "gateway" else WorkerSettings
    [item] = pod_template(objects, role)["spec"]["volumes"][0]["configMap"]["items"]
    return kind.model_validate_json(objects[f"ConfigMap/demo-{role}"]["data"][item["key"]])


@pytest.mark.parametrize(
    ("listed", "stages"),
    [
        ([], {"decode": ["visual", "audio", "prefill", "decode"]}),
        (["visual", "decode"], {"visual": ["visual"], "decode": ["audio", "prefill", "decode"]}),
        (["prefill", "decode"], {"prefill": ["visual", "audio", "prefill"], "decode": ["decode"]}),
        (["audio", "prefill"], {"audio": ["audio"], "prefill": ["visual", "prefill", "decode"]}),
    ],
)
def test_a_role_that_is_left_out_runs_in_the_next(listed, stages):
    objects = render(**{role: {} for role in listed})
    assert {key for key in objects if key.startswith("Deployment")} == {
        f"Deployment/demo-{role}" for role in (*stages, "gateway")
    }
    assert {role: list(settings(objects, role).stages) for role in stages} == stages
    assert settings(objects, "gateway").workers == {role: [f"demo-{role}-pods.team.svc:8000"] for role in stages}


def test_a_models_defaults_and_the_allowed_origins_reach_the_gateway():
    defaults = {"sampling": "checkpoint", "truncate": True, "allowSpecialTokens": True, "chatTemplateKwargs": {"aB": 0}}
    defaults["vadFilter"] = False
    objects = render(models=[{"uri": "hf://org/chat", "defaults": defaults}], gateway={"allowedOrigins": ["*"]})
    gateway = settings(objects, "gateway")
    assert gateway.allowed_origins == ["*"]
    assert gateway.models[0].defaults.model_dump() == {
        "sampling": "checkpoint",
        "truncate": True,
        "allow_special_tokens": True,
        "vad_filter": False,
        "chat_template_kwargs": {"aB": 0},
    }


def test_every_field_of_a_model_and_a_role_reaches_its_pod():
    fields = {"dtype": "float32", "maxContext": 99, "kvCache": {"size": "2Mi", "dtype": "bfloat16"}}
    fields |= {"task": "chat", "pinned": True, "priority": -2, "activations": "wide"}
    fields |= {"quantization": "int8", "unquantizedLayers": ["lm_head"], "speculation": "promptLookup"}
    fields |= {"adapters": [{"name": "legal", "uri": "pvc://disk/legal"}], "maxLoadedAdapters": 3}
    fields["kvCache"] |= {"prefixSize": 0, "hostSize": "1Gi"}
    fields |= {"imageDetail": "low", "maxImagePixels": 7, "transcribeWith": "ears", "chatTemplate": "{{ messages }}"}
    objects = render(
        models=[{"uri": "hf://org/chat/small/@v2", **fields}, {"name": "ears", "uri": "pvc://disk/whisper"}],
        visual={"dtype": "float16", "maxBatchSize": 3, "device": "cpu", "embeddingCacheSize": "1Ki", "maxWaiting": 4},
        decode={"maxBatchSize": 5, "segmentTokens": 16, "admission": "worstCase", "stallTimeout": "1m30s"},
    )
    visual = settings(objects, "visual")
    decode = settings(objects, "decode")
    assert visual.models[0].model_dump() == {
        "name": "org/chat/small/",
        "source": {"repo": "org/chat", "revision": "v2", "path": "small"},
        "commit": None,
        "task": "chat",
        "pinned": True,
        "priority": -2,
        "quantization": "int8",
        "unquantized_layers": ["lm_head"],
        "activations": "wide",
        "speculation": "promptLookup",
        "dtype": "float32",
        "max_context": 99,
        "kv_cache_bytes": 2 << 20,
        "kv_cache_dtype": "bfloat16",
        "prefix_cache_bytes": 0,
        "host_cache_bytes": 1 << 30,
        "adapters": [{"name": "legal", "source": {"path": "/models/disk/legal"}, "commit": None}],
        "max_loaded_adapters": 3,
    }
    assert visual.models[1].source.path == "/models/disk/whisper"
    assert visual.device == "cpu"
    assert visual.stall_seconds == 120
    assert visual.stages["visual"].dtype == "float16"
    assert visual.stages["visual"].max_batch_size == 3
    assert visual.stages["visual"].embedding_cache_bytes == 1024
    assert visual.stages["visual"].max_waiting == 4
    assert decode.device == "cuda"
    assert decode.stall_seconds == 90
    assert decode.stages["decode"].max_batch_size == 5
    assert decode.stages["decode"].segment_tokens == 16
    assert decode.stages["decode"].admission == "worstCase"
    assert settings(objects, "gateway").models[0].model_dump(exclude={"defaults"}) == {
        "name": "org/chat/small/",
        "speak_with": None,
        "image_detail": "low",
        "max_image_pixels": 7,
        "transcribe_with": "ears",
        "chat_template": "{{ messages }}",
        "adapters": ["legal"],
    }


def test_two_resources_never_share_a_child():
    names = ["a", "a-decode", "a-gateway", "a-worker", "a-pods", "b" * 49 + "c", "b" * 49 + "d"]
    children = {name: render(name, **ALL_ROLES) for name in names}
    for one, other in combinations(names, 2):
        assert not children[one].keys() & children[other].keys()
    assert max(len(key.partition("/")[2]) for key in children[names[-1]]) == 63


@pytest.mark.parametrize(
    ("change", "replaced"),
    [
        ({"decode": {"replicas": 3}}, set()),
        ({"decode": {"maxBatchSize": 3}}, {"decode"}),
        ({"models": [MODEL | {"imageDetail": "low", "maxContext": 9}, {"uri": "hf://org/more"}]}, set()),
        ({"memory": {"lowWatermark": 0.5}}, set()),
        ({"models": [MODEL, {"uri": "pvc://new-claim/model"}]}, set(ALL_ROLES)),
        ({"token": "new"}, {*ALL_ROLES, "gateway"}),
    ],
)
def test_a_change_replaces_only_the_pods_that_read_it(change, replaced):
    before = render(**ALL_ROLES)
    after = render(**ALL_ROLES | change)
    roles = (*ALL_ROLES, "gateway")
    assert {role for role in roles if pod_template(before, role) != pod_template(after, role)} == replaced


def test_a_role_at_zero_is_known_to_the_gateway_with_the_stages_that_it_runs():
    objects = render(prefill={"autoscaling": {"minReplicas": 0, "maxReplicas": 1}}, decode={})
    assert objects["Deployment/demo-prefill"]["spec"]["replicas"] == 0
    assert settings(objects, "gateway").sleepers == ["visual", "audio", "prefill"]


@pytest.mark.parametrize(
    ("role", "batch_sizes"),
    [
        ("decode", {"visual": None, "audio": None, "prefill": 2, "decode": 2}),
        ("prefill", {"visual": None, "audio": None, "prefill": 2, "decode": 2}),
        ("audio", {"visual": 2, "audio": 2, "prefill": None, "decode": None}),
    ],
)
def test_a_roles_limits_hold_for_the_stages_that_it_absorbs(role, batch_sizes):
    stages = settings(render(**{role: {"maxBatchSize": 2, "maxWaiting": 3}}), role).stages
    assert {name: stage.max_waiting for name, stage in stages.items()} == dict.fromkeys(ALL_ROLES, 3)
    assert {name: stage.max_batch_size for name, stage in stages.items()} == batch_sizes


@pytest.mark.parametrize(
    ("autoscaling", "scaled_to", "replicas"),
    [
        ({"minReplicas": 2, "maxReplicas": 4}, {}, 2),
        ({"minReplicas": 2, "maxReplicas": 4}, {"gateway": 3}, 3),
        ({"external": True}, {}, None),
    ],
)
def test_an_autoscaled_gateway_has_the_count_of_its_scaler(autoscaling, scaled_to, replicas):
    objects = render(gateway={"autoscaling": autoscaling}, context=RenderContext(autoscaled_replicas=scaled_to))
    assert objects["Deployment/demo-gateway"]["spec"].get("replicas") == replicas


def test_suspending_takes_every_count_to_zero_and_changes_nothing_else():
    spec = {
        "visual": {"autoscaling": {"external": True}},
        "audio": {"autoscaling": {"maxReplicas": 3}},
        "decode": {"replicas": 2},
        "context": RenderContext(autoscaled_replicas={"audio": 3}),
    }
    expected = render(**spec)
    for role in ("visual", "audio", "decode", "gateway"):
        expected[f"Deployment/demo-{role}"]["spec"]["replicas"] = 0
    assert render(**spec, suspend=True) == expected


def test_callers_reach_running_gateways_and_need_a_secret():
    before = render(gateway={"apiKeySecret": "keys"})
    after = render(gateway={"apiKeySecret": "keys", "callers": [{"name": "a", "tokensPerMinute": 5}]})
    assert settings(after, "gateway").callers[0].tokens_per_minute == 5
    assert pod_template(after, "gateway") == pod_template(before, "gateway")
    with pytest.raises(SpecError, match="isolateCaches: needs apiKeySecret"):
        render(gateway={"isolateCaches": True})
