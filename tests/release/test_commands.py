"""Scripts that were written for a release's commands still work."""

import json

import pytest

from tests.release.comparison import losses, narrowings
from tests.release.observe import commands, serving


@pytest.fixture(scope="module")
def flags():
    return commands.flags()


@pytest.fixture(scope="module")
def exit_codes(tmp_path_factory):
    return commands.exit_codes(tmp_path_factory.mktemp("commands"))


def variables_of(flags):
    """Returns the environment variable that each command's flags can come from."""
    return {
        f"{command} {name}": flag["x-variable"]
        for command, schema in flags["properties"].items()
        for name, flag in schema["properties"].items()
        if "x-variable" in flag
    }


def test_every_command_keeps_its_flags_with_their_defaults_and_ranges(release, flags):
    assert narrowings(release.read("flags"), flags) == []


def test_flags_are_still_read_from_their_variables(release, flags):
    assert losses(variables_of(release.read("flags")), variables_of(flags)) == []


def test_exit_codes_are_the_same(release, exit_codes):
    assert losses(release.read("exit_codes"), exit_codes) == []


def test_status_reads_a_released_gateway(release):
    status = release.read("status")
    with serving.answering(json.dumps(status).encode()) as url:
        output = commands.output_of(commands.QUARTET, "status", url)
    assert [model for model in status["models"] if model not in output] == []
