"""The command's options."""

import asyncio
import json
import math
import sys
from dataclasses import replace
from importlib import util
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from quartet_operator.bench.workloads import WORKLOADS, Workload

DEFAULT_WORKLOADS = ["single", "batch", "prompt"]


def _count(text: str, least: int = 1) -> Any:
    return typer.Option(min=least, help=text, show_default=False, rich_help_panel="Changing the workloads")


def bench(
    urls: Annotated[list[str], typer.Argument(metavar="URL...", help="Servers take turns. Ratios are to the first.")],
    workload: Annotated[
        list[str], typer.Option("--workload", "-w", help=f"Any of {', '.join(WORKLOADS)}.")
    ] = DEFAULT_WORKLOADS,
    model: Annotated[
        list[str] | None, typer.Option(help="Once, or for each URL. Default: the first that suits.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    audio: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="For transcribe and audio.")] = None,
    first_limit: Annotated[float, typer.Option(min=0, help="For goodput: seconds to the first token.")] = math.inf,
    gap_limit: Annotated[float, typer.Option(min=0, help="For goodput: seconds between tokens.")] = math.inf,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Every round's figures.")] = None,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="A .png, .svg or .pdf of each wait.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="QUARTET_API_KEY", help="Sent to every URL.")] = None,
    concurrency: Annotated[int | None, _count("Requests open at once.")] = None,
    rate: Annotated[float | None, _count("Requests a second, at random times, in place of a concurrency.", 0)] = None,
    requests: Annotated[int | None, _count("In each round.")] = None,
    prompt_tokens: Annotated[int | None, _count("In each request.")] = None,
    output_tokens: Annotated[int | None, _count("In each answer.")] = None,
    images: Annotated[int | None, _count("In each request that has any.")] = None,
) -> None:
    """Load-test OpenAI-compatible servers, and compare them."""
    if missing := [name for name in ("aiohttp", "PIL", *(["matplotlib"] if plot else [])) if not util.find_spec(name)]:
        print(
            f"This needs {', '.join(missing)}. In Quartet's source folder, run: pip install '.[bench]'", file=sys.stderr
        )
        raise typer.Exit(1)
    from quartet_operator.bench import (
        client,  # need the extra
        load,  # need the extra
        measures,  # need the extra
        report,  # need the extra
    )

    names, models = [name.strip() for it in workload for name in it.split(",")], model or []
    for problem, option, message in [
        (set(names) - WORKLOADS.keys(), "--workload", f"the workloads are {', '.join(WORKLOADS)}"),
        ({"transcribe", "audio"} & set(names) and not audio, "--audio", "transcribe and audio need a recording"),
        (len(models) not in (0, 1, len(urls)), "--model", "give it once, or once for each URL"),
        (
            rate is not None and (concurrency or not rate > 0),
            "--rate",
            "it must be above 0, and replaces --concurrency",
        ),
        (plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"), "--plot", "it must end in .png, .svg or .pdf"),
        (any(it and not it.parent.is_dir() for it in (plot, json_file)), "--json or --plot", "its folder is missing"),
    ]:
        if problem:
            raise typer.BadParameter(message, param_hint=option)
    recording, headers = audio.read_bytes() if audio else b"", {"Authorization": f"Bearer {api_key}"} if api_key else {}
    servers = [
        client.Server.at(url, models[n % len(models)] if models else None, recording) for n, url in enumerate(urls)
    ]
    if len(set(urls)) < len(urls):
        servers = [replace(it, name=f"{n}: {it.name}") for n, it in enumerate(servers, 1)]
    changes = {"concurrency": concurrency, "rate": rate, "requests": requests, "images": images}
    changes |= {"prompt_tokens": prompt_tokens, "output_tokens": output_tokens}
    chosen = {name: _changed(WORKLOADS[name], changes) for name in names}

    results, failures = {}, []
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(
            "", total=rounds * len(urls) * sum(it.count + it.interruptions for it in chosen.values())
        )
        for name, it in chosen.items():
            progress.update(task, description=name)
            try:
                runs = asyncio.run(
                    load.compare(servers, [it] * len(urls), rounds, headers, lambda: progress.advance(task))
                )
            except client.BenchError as error:
                failures.append(f"{name}: {error}")
                continue
            result = results[name] = report.Result(it, runs, measures.Limits(first_limit, gap_limit))
            failures += [
                f"{name}: a request to {s} failed: {e}." for s in runs for e in sorted(set(result.errors(s)))[:3]
            ]
    if results:
        Console(width=None if sys.stdout.isatty() else 220).print(report.table(results))
    if results and json_file:
        json_file.write_text(json.dumps(report.as_json(results), indent=2) + "\n")
    if results and plot:
        from quartet_operator.bench.plot import plot as draw

        draw(results, plot)
    if failures:
        print(*failures, sep="\n", file=sys.stderr)
        raise typer.Exit(1)


def _changed(workload: Workload, changes: dict[str, Any]) -> Workload:
    given = {key: value for key, value in changes.items() if value and (key != "images" or workload.images)}
    if "requests" not in given and ("rate" in given or "concurrency" in given):
        each = workload.count // workload.concurrency
        given["requests"] = math.ceil(30 * given["rate"]) if "rate" in given else each * given["concurrency"]
    return replace(workload, **given)
