"""`quartet render`, and `quartet serve` as far as it gets before it starts a process."""

import re
import socket
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from quartet_operator.cli.main import app
from tests.unit.operator.specs import BAD_SPECS, EXAMPLES, resource, with_model


def quartet(command, *documents, options=()):
    """Runs a subcommand with these documents on its standard input."""
    return CliRunner().invoke(app, [command, "-f", "-", *options], input=yaml.safe_dump_all(documents))


def without(modules, *arguments):
    """Runs the command as if these modules were not installed."""
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({modules})); from quartet_operator.cli.main import main; main()"
    )
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("command", ["render", "serve"])
@pytest.mark.parametrize("bad", BAD_SPECS.values(), ids=BAD_SPECS)
def test_a_bad_spec_is_refused_with_its_field_and_reason(command, bad):
    result = quartet(command, bad.resource)
    assert result.exit_code == 2
    assert result.stdout == ""
    assert re.search(rf"{re.escape(bad.field)}: .*({bad.reason})", result.stderr)


@pytest.mark.parametrize(
    ("command", "uri", "reason"),
    [("render", "file:///data/chat", "works only with `quartet serve`"), ("serve", "pvc://a/b", "needs a cluster")],
)
def test_a_source_that_cannot_be_reached_from_there_is_refused(command, uri, reason):
    result = quartet(command, with_model(uri=uri))
    assert result.exit_code == 2
    assert re.search(rf"spec.models\[0\].uri: .*{reason}", result.stderr)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_renders_with_no_extra_installed(example):
    result = without(["aiohttp", "kopf", "kubernetes", "torch"], "render", "-f", example)
    assert result.returncode == 0, result.stderr
    assert {child["kind"] for child in yaml.safe_load_all(result.stdout)} - {"StatefulSet"} == {
        "ConfigMap",
        "Deployment",
        "NetworkPolicy",
        "PodDisruptionBudget",
        "Secret",
        "Service",
    }


def test_serve_says_what_to_install():
    result = without(["torch"], "serve", "org/chat")
    assert result.returncode == 1
    assert "needs torch" in result.stderr
    assert "pip install '.[server]'" in result.stderr


def test_serve_needs_neither_av_nor_the_operators_packages():
    """The command gets as far as listening, which it is made to fail at so that no process starts."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = without(["av", "kopf", "kubernetes"], "serve", "org/chat", "--port", port)
    assert "Cannot listen" in result.stderr


def test_the_package_runs_as_the_command():
    result = subprocess.run([sys.executable, "-m", "quartet_operator.cli", "--help"], capture_output=True, text=True)
    assert "Usage: quartet" in result.stdout


def test_render_takes_every_deployment_of_a_file_and_serve_only_one():
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
    elsewhere = resource("b") | {"metadata": {"name": "b", "namespace": "own"}}
    result = quartet("render", resource("a"), claim, elsewhere, options=["-n", "given"])
    secrets = [child["metadata"] for child in yaml.safe_load_all(result.stdout) if child["kind"] == "Secret"]
    names = [(secret["name"], secret["namespace"]) for secret in secrets]
    assert names == [("a-worker-token", "given"), ("b-worker-token", "own")]
    assert "PersistentVolumeClaim" in result.stderr
    assert "there are 2 ModelDeployments" in quartet("serve", resource("a"), resource("b")).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name either models"),
        (["org/chat", "-f", EXAMPLES[0]], "Name either models"),
        (["-f", "absent.yaml"], "Cannot read absent.yaml: No such file"),
        ([EXAMPLES[0]], "use -f"),
    ],
)
def test_serve_explains_wrong_arguments(arguments, message):
    result = CliRunner().invoke(app, ["serve", *map(str, arguments)])
    assert result.exit_code == 2
    assert message in result.stderr
