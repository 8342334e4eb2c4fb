"""What a release stored or sends is still read whole: settings files, reports, and the rollout in the Secret."""

import pytest

from tests.release.comparison import inline_references, losses, narrowings
from tests.release.observe import commands, formats
from tests.release.releases import unreviewed


@pytest.mark.parametrize("format_name", formats.CLASSES)
def test_a_format_keeps_every_field_and_default_and_needs_no_new_one(release, format_name):
    """Defaults matter as much as fields, since settings and rollouts are written without them."""
    old_schema = inline_references(release.read("schemas")[format_name])
    new_schema = inline_references(formats.schemas()[format_name])
    assert unreviewed(narrowings(old_schema, new_schema)) == []


def test_released_settings_open_whole(release):
    for name, settings in release.read("settings").items():
        assert losses(settings, formats.reopen(formats.settings_format(name), settings), name) == []


def test_released_reports_open_whole(release):
    for pod in release.read("status")["pods"]:
        assert losses(pod["report"], formats.reopen("worker report", pod["report"])) == []


def test_a_stored_rollout_opens_whole_and_is_written_back_the_same(release):
    """The operator starts afresh from one that it cannot read, and would lose the last good spec without a word."""
    stored = release.read("stored_rollout")
    assert formats.reopen("stored rollout", stored, exclude_defaults=True) == stored


def test_a_stored_last_good_spec_can_still_be_rolled_back_to(release):
    manifest = release.manifests()[-1] | {"spec": release.read("stored_rollout")["good"]["spec"]}
    settings = commands.settings_files(commands.render([manifest]))
    assert len(settings) == 5
    assert losses({name: release.read("settings")[name] for name in settings}, settings) == []
