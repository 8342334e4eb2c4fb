import json

import pytest
import yaml

from quartet_operator.spec.generate import generated_files
from quartet_operator.spec.manifest import read_manifest, validate
from quartet_operator.spec.quantity import whole
from quartet_operator.spec.rules import SpecError
from tests.unit.operator.specs import GOOD_SPECS, REPOSITORY, resource, with_model

TEXT = (REPOSITORY / "examples/assistant.yaml").read_text()


@pytest.mark.parametrize("path", generated_files(), ids=str)
def test_generated_files_are_fresh(path):
    assert (REPOSITORY / path).read_text() == generated_files()[path], "run `make generate`"


@pytest.mark.parametrize("good", GOOD_SPECS.values(), ids=GOOD_SPECS)
def test_a_good_spec_is_accepted(good):
    assert len(validate(good).spec.models) == len(good["spec"]["models"])


def test_a_role_with_no_value_is_left_out_and_an_empty_one_is_listed():
    spec = validate(GOOD_SPECS["empty and null fields"]).spec
    assert {role: pods.replicas for role, pods in spec.roles.items()} == {"audio": 1, "decode": 1}


@pytest.mark.parametrize(
    ("uri", "name"),
    [("hf://org/chat@v2", "org/chat"), ("pvc://models/chat", "models/chat"), ("file:///data/chat", "/data/chat")],
)
def test_a_model_is_named_for_its_uri(uri, name):
    assert validate(with_model(name=None, uri=uri)).spec.models[0].served_name == name


@pytest.mark.parametrize(
    ("quantity", "number"), [(3, 3), ("2Gi", 2 << 30), ("0.5Mi", 1 << 19), ("2G", 2 * 10**9), ("1500m", 2), ("1.0", 1)]
)
def test_quantities_round_up(quantity, number):
    assert whole(quantity) == number


def test_every_problem_is_told_at_once_with_a_hint():
    with pytest.raises(SpecError) as refusal:
        validate(resource(device="gpu", decode={"tensorParalel": 2}))
    assert refusal.value.problems == [
        "spec.device: must be 'cpu' or 'cuda'",
        "spec.decode.tensorParalel: unknown field; did you mean tensorParallel?",
    ]


SAME_RESOURCE = {
    "BOM": TEXT.encode("utf-8-sig"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "UTF-16": TEXT.encode("utf-16"),
    "empty documents": f"---\n---\n{TEXT}---\n# the end\n".encode(),
    "JSON with tabs": json.dumps(yaml.safe_load(TEXT), indent="\t").encode(),
    "a List": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [yaml.safe_load(TEXT)]}).encode(),
    "anchors": TEXT.replace("visual: ", "visual: &one ").replace("audio: {replicas: 1}", "audio: {<<: *one}").encode(),
    "whole floats": TEXT.replace("replicas: 1", "replicas: 1.0").encode(),
    "read back from a cluster": TEXT.replace(
        "metadata:", "metadata:\n  creationTimestamp: 2026-01-02T03:04:05Z"
    ).encode()
    + b"status: {readyPods: 5/5}\n",
}


@pytest.mark.parametrize("content", SAME_RESOURCE.values(), ids=SAME_RESOURCE)
def test_a_manifest_reads_the_same_however_it_was_saved(content):
    [deployment] = read_manifest(content).deployments
    assert deployment.spec == validate(yaml.safe_load(TEXT)).spec


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"spec:\n  device: cpu\n  device: cuda\n", 'line 3: the key "device" is repeated'),
        (b"spec:\n\tdevice: cpu\n", "line 2: .* indent with spaces"),
        ("kind: x\n# café\n".encode("cp1252"), "line 2: this is not UTF-8"),
        (b"", "there is no ModelDeployment"),
        (b"apiVersion: v1\nkind: Pod\n", "there is no ModelDeployment"),
        (b"apiVersion: quartet.dev/v1alpha1\nkind: Modeldeployment\n", "kind: must be 'ModelDeployment'"),
        (b"- a\n", "must be a mapping"),
        (b"kind: !!python/name:os.getcwd\n", "line 1: could not determine a constructor"),
        (b"a: " + b"[" * 5000, "not YAML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_manifest_says_where(content, problem):
    with pytest.raises(SpecError, match=problem):
        read_manifest(content)
