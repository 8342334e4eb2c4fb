"""What a spec means under `quartet serve`."""

from quartet_operator.local.adapt import cluster_only_fields, gateway_variables, shorthand_spec, worker_variables
from quartet_operator.spec.manifest import validate
from tests.unit.operator.specs import resource


def test_the_shorthand_takes_repositories_uris_and_folders(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path)
    spec = shorthand_spec(["org/a", "hf://org/b@v2", "mine"])
    assert {model.served_name: model.uri for model in spec.models} == {
        "org/a": "hf://org/a",
        "org/b": "hf://org/b@v2",
        "mine": f"file://{tmp_path.resolve()}/mine",
    }


def test_a_local_run_uses_each_field_or_names_it():
    spec = validate(
        resource(
            decode={"resources": {"limits": {"cpu": "1500m", "memory": "1Gi"}, "requests": {"cpu": 1}}},
            visual={"podTemplate": {"spec": {"hostNetwork": True}}},
            gateway={"service": {"type": "NodePort"}},
            hub={"offline": True, "endpoint": "https://example.com", "cacheClaim": "cache"},
        )
    ).spec
    assert worker_variables(spec, spec.decode) == {
        "QUARTET_CPU_LIMIT": "2",
        "QUARTET_MEMORY_LIMIT": str(1 << 30),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_ENDPOINT": "https://example.com",
    }
    assert cluster_only_fields(spec) == [
        "spec.hub.cacheClaim",
        "spec.gateway.service",
        "spec.visual.podTemplate",
        "spec.decode.resources.requests",
    ]


def test_the_gateway_is_told_its_memory_limit():
    spec = validate(resource(gateway={"resources": {"limits": {"memory": "1Gi", "cpu": 1}}})).spec
    assert gateway_variables(spec) == {"QUARTET_MEMORY_LIMIT": str(1 << 30)}
    assert cluster_only_fields(spec) == ["spec.gateway.resources.limits.cpu"]
