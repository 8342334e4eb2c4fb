"""Reading a manifest, and the messages for one that is wrong."""

import json

import pytest
import yaml

from quartet_operator.spec.manifest import read_manifest, validate
from quartet_operator.spec.rules import SpecError
from tests.unit.operator.specs import REPOSITORY, resource

TEXT = (REPOSITORY / "examples/assistant.yaml").read_text()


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


def test_a_no_break_space_that_breaks_the_syntax_is_named_with_its_line():
    with pytest.raises(SpecError, match="line 2 has a no-break space"):
        read_manifest("kind: ModelDeployment\nmetadata:\N{NO-BREAK SPACE}\n  name: demo\n".encode())
