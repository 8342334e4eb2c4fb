"""A release's resources, chart values and image builds still work with the working tree."""

import jsonschema
import pytest
import yaml

from tests.release.comparison import losses, narrowings
from tests.release.observe import commands, formats, source
from tests.release.releases import FOLDER, RELEASES, WORKING_TREE, unreviewed


@pytest.fixture(scope="module")
def children(release):
    """Gives the objects that the working tree renders from the release's manifests."""
    return commands.render(release.manifests())


def crd_schemas(tree):
    """Returns the schema of each version that the CRD serves."""
    served = [version for version in tree.crd()["versions"] if version["served"]]
    return {version["name"]: version["schema"]["openAPIV3Schema"] for version in served}


def crd_identity(tree):
    crd = tree.crd()
    versions = [{field: version[field] for field in ("name", "served", "subresources")} for version in crd["versions"]]
    return crd | {"versions": versions}


def field_names(schema):
    """Returns the name of every field in a schema, at any depth."""
    fields = schema.get("items", schema).get("properties", {})
    return set(fields).union(*map(field_names, fields.values()))


def keys_in(document):
    if isinstance(document, dict):
        return set(document).union(*map(keys_in, document.values()))
    if isinstance(document, list):
        return set().union(*map(keys_in, document))
    return set()


def test_the_crd_keeps_its_names_and_versions(release):
    assert losses(crd_identity(release), crd_identity(WORKING_TREE)) == []


def test_the_crd_keeps_every_field_value_and_default_and_no_rule_is_tighter(release):
    schemas = crd_schemas(WORKING_TREE)
    for version, old_schema in crd_schemas(release).items():
        assert unreviewed(narrowings(old_schema, schemas[version])) == []


def test_released_manifests_are_valid_under_the_crd(release):
    """CEL rules need an API server, so tests/cluster/test_admission.py applies the same manifests."""
    schemas = crd_schemas(WORKING_TREE)
    for manifest in release.manifests():
        jsonschema.validate(manifest, schemas[manifest["apiVersion"].partition("/")[2]])


def test_released_manifests_render_with_the_same_names_labels_ports_and_commands(release, children):
    assert losses(release.read("objects"), commands.public_parts(children)) == []


def test_released_manifests_give_pods_the_same_settings(release, children):
    assert losses(release.read("settings"), commands.settings_files(children)) == []


def test_released_images_can_read_the_settings_of_released_manifests(release, children):
    """A new operator may run old images, whose pods refuse a setting that they do not know."""
    old_schemas = release.read("schemas")
    for name, settings in commands.settings_files(children).items():
        jsonschema.validate(settings, old_schemas[formats.settings_format(name)])


def test_the_chart_keeps_every_value_and_no_rule_is_tighter(release):
    assert unreviewed(narrowings(release.values_schema(), WORKING_TREE.values_schema())) == []


def test_the_chart_keeps_its_defaults(release):
    assert losses(release.values(), WORKING_TREE.values()) == []


def test_released_values_are_valid(release):
    """tests/cluster/test_released_values.py renders them, which takes helm."""
    jsonschema.validate(release.values(), WORKING_TREE.values_schema())
    jsonschema.validate(release.every_value(), WORKING_TREE.values_schema())


@pytest.mark.parametrize("subject", ["build arguments", "condition types", "environment variables", "error codes"])
def test_the_source_still_has(release, subject):
    assert losses(release.read("source")[subject], source.scan(WORKING_TREE)[subject]) == []


def test_each_release_was_recorded_with_every_field_and_value(release):
    """This fails after a recording if every_field.yaml or every_value.yaml had fallen behind."""
    every_field = release.manifests()[-1]
    spec_schema = crd_schemas(release)[every_field["apiVersion"].partition("/")[2]]["properties"]["spec"]
    assert field_names(spec_schema) - keys_in(every_field) == set()
    assert field_names(release.values_schema()) - keys_in(release.every_value()) == {"global"}


def test_there_is_a_release_and_every_reviewed_change_has_a_reason():
    assert RELEASES
    assert all(yaml.safe_load((FOLDER / "reviewed_changes.yaml").read_text()).values())
