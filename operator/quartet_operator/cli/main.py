"""The `quartet` command: `serve`, `check`, `render`, `status` and `bench`."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from http.client import HTTPException
from importlib import util
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer
import yaml
from pydantic import ValidationError
from rich.console import Console

from quartet_operator.aliases import alias_settings, without_a_cluster
from quartet_operator.bench.command import bench
from quartet_operator.cli.status import read_status, status_tables
from quartet_operator.kube.names import Owner
from quartet_operator.kube.objects import RenderContext, desired_objects
from quartet_operator.kube.pods import Images, PodRules
from quartet_operator.kube.policies import NetworkPeers
from quartet_operator.local import adapt
from quartet_operator.plan import worker_groups
from quartet_operator.spec.manifest import read_manifest
from quartet_operator.spec.resource import KIND, ModelDeployment, Spec
from quartet_operator.spec.rules import SpecError
from quartet_server.contract.settings import Quantization

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2

# These show that the `server` extra is installed. `av` is left out, since only decoding a file needs it.
_SERVER_MODULES = ("aiohttp", "fastapi", "torch", "transformers", "uvloop")

_QuantizationOption = Annotated[Quantization, typer.Option(help="Quantize the weights as they are loaded.")]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def main() -> None:
    app(prog_name="quartet")


@app.callback(invoke_without_command=True)
def quartet(show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Serve multimodal models as visual, audio, prefill and decode pods."""
    if show_version:
        print(_installed_version())
        raise typer.Exit


@app.command()
def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="Repository ids, paths or URIs, to serve from one worker."),
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="A ModelDeployment, or - for standard input.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    quantization: _QuantizationOption = "none",
) -> None:
    """Run a ModelDeployment, or some models, as processes on this machine."""
    if bool(models) == bool(file):
        _fail("Name either models, as in `quartet serve HuggingFaceTB/SmolLM2-135M-Instruct`, or a file with -f.")
    if file and quantization != "none":
        _fail("With -f, set `quantization` on the models in the file.")
    with _reporting_problems(file):
        spec = _only_spec(file) if file else adapt.shorthand_spec(models or [], quantization)
        groups = worker_groups(spec, adapt.find_folder)
        alias_settings(spec, without_a_cluster)
    if not file:  # with no spec to name a device, the worker takes a GPU if there is one
        groups = {
            role: replace(group, settings=group.settings.model_copy(update={"device": "auto"}))
            for role, group in groups.items()
        }
    unused = adapt.cluster_only_fields(spec)
    if unused:
        _note(f"These fields apply only on a cluster: {', '.join(unused)}.")
    _require_server_extra("Serving")

    from quartet_operator.local import supervisor  # it needs the `server` extra

    try:
        supervisor.serve(spec, groups, host, port)
    except supervisor.ServeError as error:
        _fail(str(error), EXIT_FAILURE)


@app.command()
def check(
    model: Annotated[str, typer.Argument(help="A repository id, a folder, a GGUF file or a URI.")],
    device: Annotated[
        Literal["cpu", "cuda"], typer.Option(help="The device to size it for. No GPU is needed.")
    ] = "cpu",
    tensor_parallel: Annotated[int, typer.Option(min=1, help="The number of ranks to size it for.")] = 1,
    quantization: _QuantizationOption = "none",
) -> None:
    """Say whether a model is served, by which roles, and in how much memory, without downloading its weights."""
    with _reporting_problems(None):
        (group,) = worker_groups(adapt.shorthand_spec([model], quantization), adapt.find_folder).values()
    _require_server_extra("Checking a model")
    settings = group.settings.model_copy(update={"device": device, "tensor_parallel": tensor_parallel})
    command = [sys.executable, "-m", "quartet_server.rank.check", settings.model_dump_json()]
    raise typer.Exit(subprocess.run(command, check=False).returncode)


@app.command()
def render(
    file: Annotated[Path, typer.Option("--file", "-f", help="ModelDeployments, or - for standard input.")],
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="The namespace of resources that name none.")
    ] = "default",
    cpu_image: Annotated[str, typer.Option(help="The image of the gateway and of CPU workers.")] = Images.cpu,
    cuda_image: Annotated[str, typer.Option(help="The image of CUDA workers.")] = Images.cuda,
    operator_namespace: Annotated[
        str, typer.Option(help="The operator's namespace, which the NetworkPolicy lets in.")
    ] = NetworkPeers.operator_namespace,
    istio_ambient: Annotated[
        bool, typer.Option("--istio-ambient", help="The NetworkPolicy lets in Istio's tunnel and probes.")
    ] = False,
    no_fs_group: Annotated[bool, typer.Option("--no-fs-group", help="Set no fsGroup, as on OpenShift.")] = False,
) -> None:
    """Print the objects that the operator would apply."""
    images = Images(cpu_image, cuda_image)
    peers = NetworkPeers(operator_namespace, istio_ambient=istio_ambient)
    context = RenderContext(peers, PodRules(sets_fs_group=not no_fs_group))
    objects = []
    with _reporting_problems(file):
        for resource in _read_resources(file):
            metadata = resource.metadata
            owner = Owner(metadata.name, metadata.namespace or namespace, metadata.uid)
            objects += desired_objects(owner, resource.spec, images, token="generated-by-the-operator", context=context)
    yaml.dump_all(objects, sys.stdout, _DumperWithoutAliases, sort_keys=False)


@app.command()
def status(
    url: Annotated[str, typer.Argument(help="The URL of a gateway.")] = "http://127.0.0.1:8000",
    api_key: Annotated[
        str | None, typer.Option(envvar="QUARTET_API_KEY", help="The gateway's API key, if it asks for one.")
    ] = None,
) -> None:
    """Show a deployment's pods and models, with their memory."""
    try:
        view = read_status(url, api_key)
    except (OSError, ValueError, HTTPException) as error:
        cause = "it is not a Quartet gateway" if isinstance(error, ValidationError) else getattr(error, "reason", error)
        _fail(f"Cannot read the status of {url}: {cause}.", EXIT_FAILURE)
    Console(width=None if sys.stdout.isatty() else 200).print(*status_tables(view), sep="\n")


app.command()(bench)


class _DumperWithoutAliases(yaml.SafeDumper):
    """Writes a value out in full each time, where PyYAML would refer back to it with an anchor."""

    def ignore_aliases(self, data: object) -> bool:
        return True


def _installed_version() -> str:
    try:
        return version("quartet")
    except PackageNotFoundError:
        return "unknown (running from a source tree that is not installed)"


def _require_server_extra(action: str) -> None:
    missing = ", ".join(module for module in _SERVER_MODULES if not util.find_spec(module))
    if missing:
        _fail(f"{action} needs {missing}. In Quartet's source folder, run: pip install '.[server]'", EXIT_FAILURE)


def _read_resources(file: Path) -> list[ModelDeployment]:
    manifest = read_manifest(sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes())
    if manifest.other_kinds:
        _note(f"Skipping what is not a {KIND}: {', '.join(manifest.other_kinds)}.")
    return manifest.deployments


def _only_spec(file: Path) -> Spec:
    first, *others = _read_resources(file)
    if others:
        raise SpecError([f"there are {1 + len(others)} {KIND}s in the file, and `quartet serve` runs one"])
    return first.spec


@contextlib.contextmanager
def _reporting_problems(file: Path | None) -> Iterator[None]:
    """Turns a bad spec or an unreadable file into a message, and ends the command."""
    try:
        yield
    except SpecError as error:
        _fail("\n".join(f"{file}: {problem}" if file else problem for problem in error.problems))
    except OSError as error:
        _fail(f"Cannot read {error.filename or file}: {error.strerror}.")


def _note(message: str) -> None:
    print(message, file=sys.stderr)


def _fail(message: str, code: int = EXIT_BAD_INPUT) -> NoReturn:
    _note(message)
    raise typer.Exit(code)
