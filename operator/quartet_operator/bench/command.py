"""The options of `quartet bench`, and the steps from them to its output.

The modules that need the `bench` extra are imported inside the functions, so that the other commands run without it.
"""

import asyncio
import json
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import util
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from quartet_operator.bench.workloads import WORKLOADS, Workload

if TYPE_CHECKING:
    from quartet_operator.bench.client import Server
    from quartet_operator.bench.measures import GoodputLimits
    from quartet_operator.bench.report import Result

DEFAULT_WORKLOADS = ["single", "batch", "prompt"]
ROUND_SECONDS_AT_A_RATE = 30
"""With `--rate` and no `--requests`, a round sends requests for about this long."""
MAX_ERRORS_SHOWN = 3


def _override(help_text: str, least: int = 1) -> Any:
    """An option that changes one field of every chosen workload."""
    return typer.Option(min=least, help=help_text, show_default=False, rich_help_panel="Changing the workloads")


def bench(
    urls: Annotated[list[str], typer.Argument(metavar="URL...", help="Servers take turns. Ratios are to the first.")],
    workload: Annotated[
        list[str], typer.Option("--workload", "-w", help=f"Any of {', '.join(WORKLOADS)}.")
    ] = DEFAULT_WORKLOADS,
    model: Annotated[
        list[str] | None, typer.Option(help="One model, or one for each URL. Default: the first that suits.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How many times each workload is run.")] = 3,
    audio: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A recording, for transcribe and audio.")
    ] = None,
    first_limit: Annotated[float, typer.Option(min=0, help="For goodput: seconds to the first token.")] = math.inf,
    gap_limit: Annotated[float, typer.Option(min=0, help="For goodput: seconds between tokens.")] = math.inf,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Every round's figures.")] = None,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="A .png, .svg or .pdf of each wait.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="QUARTET_API_KEY", help="Sent to every URL.")] = None,
    concurrency: Annotated[int | None, _override("Requests open at once.")] = None,
    rate: Annotated[
        float | None, _override("Requests a second, at random times, in place of a concurrency.", 0)
    ] = None,
    requests: Annotated[int | None, _override("Requests in each round.")] = None,
    prompt_tokens: Annotated[int | None, _override("Tokens in each prompt.")] = None,
    output_tokens: Annotated[int | None, _override("Tokens in each answer.")] = None,
    images: Annotated[int | None, _override("Images in each request that has any.")] = None,
) -> None:
    """Load-test OpenAI-compatible servers, and compare them."""
    _require_extra(for_plot=plot is not None)
    from quartet_operator.bench.measures import GoodputLimits

    names = [name.strip() for listed in workload for name in listed.split(",")]
    models = model or []
    if set(names) - WORKLOADS.keys():
        raise typer.BadParameter(f"the workloads are {', '.join(WORKLOADS)}", param_hint="--workload")
    if {"transcribe", "audio"} & set(names) and not audio:
        raise typer.BadParameter("transcribe and audio need a recording", param_hint="--audio")
    if len(models) not in (0, 1, len(urls)):
        raise typer.BadParameter("give it once, or once for each URL", param_hint="--model")
    if rate is not None and (concurrency or not rate > 0):
        raise typer.BadParameter("it must be above 0, and replaces --concurrency", param_hint="--rate")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("it must end in .png, .svg or .pdf", param_hint="--plot")
    if any(file and not file.parent.is_dir() for file in (plot, json_file)):
        raise typer.BadParameter("its folder is missing", param_hint="--json or --plot")

    overrides = {
        "concurrency": concurrency,
        "rate": rate,
        "requests": requests,
        "images": images,
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
    }
    workloads = {name: _with_overrides(WORKLOADS[name], overrides) for name in names}
    servers = _servers(urls, models, recording=audio.read_bytes() if audio else b"")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    results, failures = _run_workloads(workloads, servers, rounds, headers, GoodputLimits(first_limit, gap_limit))
    if results:
        _write_results(results, json_file, plot)
    if failures:
        print(*failures, sep="\n", file=sys.stderr)
        raise typer.Exit(1)


def _require_extra(for_plot: bool) -> None:
    needed = ["aiohttp", "PIL", "matplotlib"] if for_plot else ["aiohttp", "PIL"]
    missing = [module for module in needed if not util.find_spec(module)]
    if missing:
        message = f"This needs {', '.join(missing)}. In Quartet's source folder, run: pip install '.[bench]'"
        print(message, file=sys.stderr)
        raise typer.Exit(1)


def _with_overrides(workload: Workload, overrides: dict[str, Any]) -> Workload:
    """The workload with the options that were given. The number of requests follows the load, unless it is given."""
    changes = {field: value for field, value in overrides.items() if value}
    if not workload.images:
        changes.pop("images", None)
    if "requests" not in changes:
        if "rate" in changes:
            changes["requests"] = math.ceil(ROUND_SECONDS_AT_A_RATE * changes["rate"])
        elif "concurrency" in changes:
            requests_per_sender = workload.count // workload.concurrency
            changes["requests"] = requests_per_sender * changes["concurrency"]
    return replace(workload, **changes)


def _servers(urls: Sequence[str], models: Sequence[str], recording: bytes) -> list["Server"]:
    from quartet_operator.bench.client import Server

    servers = []
    for index, url in enumerate(urls):
        model = models[index % len(models)] if models else None
        server = Server.at(url, model, recording)
        if len(set(urls)) < len(urls):  # results are kept by the server's name, so the names must differ
            server.name = f"{index + 1}: {server.name}"
        servers.append(server)
    return servers


def _run_workloads(
    workloads: Mapping[str, Workload],
    servers: Sequence["Server"],
    rounds: int,
    headers: Mapping[str, str],
    limits: "GoodputLimits",
) -> tuple[dict[str, "Result"], list[str]]:
    """Runs each workload under a progress bar. Returns the results by workload, and a message for each failure."""
    from quartet_operator.bench.client import BenchError
    from quartet_operator.bench.load import compare
    from quartet_operator.bench.report import Result

    results = {}
    failures = []
    requests_per_turn = sum(workload.count + workload.interruptions for workload in workloads.values())
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=rounds * len(servers) * requests_per_turn)
        for name, workload in workloads.items():
            progress.update(task, description=name)
            comparison = compare(servers, [workload] * len(servers), rounds, headers, lambda: progress.advance(task))
            try:
                runs = asyncio.run(comparison)
            except BenchError as error:
                failures.append(f"{name}: {error}")
                continue
            results[name] = Result(workload, runs, limits)
            for server in runs:
                causes = sorted(set(results[name].errors(server)))
                failures += [f"{name}: a request to {server} failed: {cause}." for cause in causes[:MAX_ERRORS_SHOWN]]
    return results, failures


def _write_results(results: Mapping[str, "Result"], json_file: Path | None, plot_file: Path | None) -> None:
    from quartet_operator.bench.report import as_json, table

    Console(width=None if sys.stdout.isatty() else 220).print(table(results))
    if json_file:
        json_file.write_text(json.dumps(as_json(results), indent=2) + "\n")
    if plot_file:
        from quartet_operator.bench.plot import plot

        plot(results, plot_file)
