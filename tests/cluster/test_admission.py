"""What `kubectl apply` accepts and refuses."""

import re

import pytest
import yaml
from typer.testing import CliRunner

from quartet_operator.cli.main import app
from tests.release.releases import RELEASES
from tests.unit.operator.specs import ADDRESSES, BAD_SPECS, EXAMPLES, GOOD_SPECS, NOT_ADDRESSES, resource, with_model

DRY_RUN = ["--dry-run=server"]


@pytest.mark.parametrize("bad", BAD_SPECS.values(), ids=BAD_SPECS)
def test_a_bad_spec_is_refused_with_its_field_and_reason(namespace, bad):
    result = namespace.apply(bad.resource, options=DRY_RUN, check=False)
    assert result.returncode != 0
    assert bad.field in result.stderr
    assert re.search(bad.reason, result.stderr)
    # A rule that cannot be evaluated is reported with its message, as if the resource had broken it.
    assert "evaluating rule" not in result.stderr


@pytest.mark.parametrize("case", ["uri with no scheme and no name", "transcriber with no scheme"])
def test_a_uri_with_no_scheme_is_not_also_blamed_on_the_names(namespace, case):
    result = namespace.apply(BAD_SPECS[case].resource, options=DRY_RUN, check=False)
    assert result.stderr.count("spec.models") == 1


def test_media_hosts_are_told_from_malformed_addresses(namespace):
    hosts = [*ADDRESSES, *NOT_ADDRESSES]
    result = namespace.apply(resource(gateway={"allowedMediaHosts": hosts}), options=DRY_RUN, check=False)
    refused = re.findall(r"allowedMediaHosts\[(\d+)\]", result.stderr)
    assert {hosts[int(index)] for index in refused} == set(NOT_ADDRESSES)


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
