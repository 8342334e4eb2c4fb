"""The specs that are accepted. Those that are refused are tested through the commands, in cli/test_main.py."""

import pytest

from quartet_operator.spec.manifest import validate
from tests.unit.operator.specs import GOOD_SPECS, with_model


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
