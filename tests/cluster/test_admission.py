"""What `kubectl apply` accepts and refuses."""

import re

import pytest
import yaml
from typer.testing import CliRunner

from quartet_operator.cli.main import app
from tests.release.releases import RELEASES
from tests.unit.operator.specs import BAD_SPECS, EXAMPLES, GOOD_SPECS, with_model

DRY_RUN = ["--dry-run=server"]


@pytest.mark.parametrize("bad", BAD_SPECS.values(), ids=BAD_SPECS)
def test_a_bad_spec_is_refused_with_its_field_and_reason(namespace, bad):
    result = namespace.apply(bad.resource, options=DRY_RUN, check=False)
    assert result.returncode != 0
    assert bad.field in result.stderr
    assert re.search(bad.reason, result.stderr)


def test_a_local_folder_is_refused(namespace):
    result = namespace.apply(with_model(uri="file:///data/chat"), options=DRY_RUN, check=False)
    assert re.search(r"spec.models\[0\].uri: .*on a cluster, use pvc://", result.stderr)


@pytest.mark.parametrize("good", GOOD_SPECS.values(), ids=GOOD_SPECS)
def test_a_good_spec_is_accepted_and_given_defaults(namespace, good):
    stored = yaml.safe_load(namespace.apply(good, options=[*DRY_RUN, "-o", "yaml"]).stdout)["spec"]
    assert stored["device"] == "cuda"
    assert stored["models"][0]["imageDetail"] == "high"


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_the_manifests_of_a_release_are_accepted(namespace, release):
    namespace.apply(*release.manifests(), options=DRY_RUN)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_and_its_rendered_objects_are_valid_and_restricted(namespace, example):
    namespace.kubectl("apply", "-f", example, *DRY_RUN)
    rendered = CliRunner().invoke(app, ["render", "-f", str(example), "-n", namespace.name]).stdout
    # A Deployment whose pods would break the namespace's level is accepted with a warning.
    result = namespace.kubectl("apply", "-f", "-", "--server-side", "--force-conflicts", *DRY_RUN, input=rendered)
    assert "deployment.apps/" in result.stdout
    assert result.stderr == ""
