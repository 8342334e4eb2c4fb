"""Measures Quartet beside llama.cpp and faster-whisper: the same weights at the same width, over HTTP, in turn."""

import argparse
import contextlib
import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ceilings import Machine, Shape
from peak_memory import forget_peak, peak_bytes
from servers import LAYOUTS, TEXT_MODEL, VISION_MODEL, quartet, server
from side_by_side import take_turns

from quartet_operator.bench.client import Server
from quartet_operator.bench.plot import plot
from quartet_operator.bench.report import Result, number, ratio_text
from quartet_operator.bench.workloads import WORKLOADS, Workload

WHISPER = "openai/whisper-tiny"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EXPERTS_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
HYBRID = "hybrid"
"""The folder, beside the GGUF files, that `random_hybrid.py` has written."""

# The larger models get smaller workloads, so that a round takes seconds.
SHORT = {
    "single": replace(WORKLOADS["single"], prompt_tokens=50, output_tokens=48),
    "prompt": replace(WORKLOADS["prompt"], prompt_tokens=512),
    "batch": replace(WORKLOADS["batch"], concurrency=8, prompt_tokens=50, output_tokens=32),
}
LONG = {"single, after 8,000 tokens": replace(WORKLOADS["single"], prompt_tokens=8000, output_tokens=64)}
VISION = {"image": WORKLOADS["image"], "mixed": replace(WORKLOADS["mixed"], interruptions=1)}


class Group(NamedTuple):
    """Workloads that share a model, and so one set of servers."""

    label: str
    model: str
    workloads: dict[str, Workload]
    gguf: str | None
    """llama.cpp's file of the same weights. Without one, the peer is faster-whisper."""
    quantization: str = "none"
    """The model's field, or "gguf" for Quartet to serve llama.cpp's own file."""
    bits: float = 16
    layout: str = "one pod"


def _named(*names: str) -> dict[str, Workload]:
    return {name: WORKLOADS[name] for name in names}


GROUPS = {
    "large": Group("SmolLM2-1.7B, 16 bits", LARGE_MODEL, SHORT, "large-f16"),
    "large-int8": Group("SmolLM2-1.7B, int8 beside q8_0", LARGE_MODEL, SHORT, "large-q8_0", "int8", 8.25),
    "large-int4": Group("SmolLM2-1.7B, int4 beside q4_0", LARGE_MODEL, SHORT, "large-q4_0", "int4", 4.85),
    "q4_0": Group("SmolLM2-1.7B, one q4_0 file", LARGE_MODEL, SHORT, "large-q4_0", "gguf", 4.62),
    "q4_k_m": Group("SmolLM2-1.7B, one q4_k_m file", LARGE_MODEL, SHORT, "large-q4_k_m", "gguf", 4.93),
    "experts": Group("granite-3.1-1b-a400m, 16 bits", EXPERTS_MODEL, SHORT, "moe-f16"),
    "hybrid": Group("A 0.5B hybrid, 16 bits", HYBRID, SHORT, "hybrid-f16"),
    "text": Group("SmolLM2-135M, 16 bits", TEXT_MODEL, _named(*SHORT), "lm-f16", layout="split"),
    "text-one-pod": Group("SmolLM2-135M, 16 bits", TEXT_MODEL, _named("batch"), "lm-f16"),
    "long": Group("SmolLM2-135M, 16 bits", TEXT_MODEL, LONG, "lm-f16"),
    "int8": Group(
        "SmolLM2-135M, int8 beside q8_0", TEXT_MODEL, _named("single", "batch"), "lm-q8_0", "int8", 8.25, "split"
    ),
    "vision": Group("SmolVLM-256M, 16 bits", VISION_MODEL, VISION, "vlm-f16", layout="split"),
    "speech": Group("whisper-tiny", WHISPER, _named("transcribe"), None, layout="split"),
}


class Row(NamedTuple):
    group: Group
    name: str
    result: Result
    peaks: list[int]
    """Each server's peak memory."""


def llama_command(group: Group, arguments: argparse.Namespace) -> list[str]:
    """It gets just the slots and the context that the workloads need, since it fills its KV cache as it starts."""
    workloads = group.workloads.values()
    slots = max(workload.concurrency + workload.interruptions for workload in workloads)
    context = slots * (max(workload.prompt_tokens + workload.output_tokens for workload in workloads) + 128)
    command = [arguments.llama_server, "-m", f"{arguments.gguf}/{group.gguf}.gguf", "--host", "127.0.0.1"]
    if group.model == VISION_MODEL:
        command += ["--mmproj", f"{arguments.gguf}/mmproj-{group.gguf}.gguf"]
    threads = len(os.sched_getaffinity(0))
    return [*command, *shlex.split(f"-t {threads} -np {slots} -c {context} {arguments.llama_flags}")]


def source_of(group: Group, arguments: argparse.Namespace) -> str:
    return str(arguments.gguf.resolve() / HYBRID) if group.model == HYBRID else group.model


def quartet_model(group: Group, arguments: argparse.Namespace) -> dict[str, str]:
    """Returns the entry of `spec.models`."""
    if group.quantization == "gguf":
        return {"name": "model", "uri": f"file://{arguments.gguf.resolve()}/{group.gguf}.gguf"}
    scheme = "file" if group.model == HYBRID else "hf"
    return {"name": "model", "uri": f"{scheme}://{source_of(group, arguments)}", "quantization": group.quantization}


def measure(group: Group, arguments: argparse.Namespace) -> Iterator[Row]:
    """Starts the peer and Quartet, and runs each workload on both."""
    if group.gguf:
        starts = {"llama.cpp": server(llama_command(group, arguments), "/health")}
    else:
        script = Path(__file__).with_name("whisper_peer.py")
        starts = {"faster-whisper": server([arguments.whisper_python, str(script), WHISPER], "/v1/models")}
    starts["Quartet"] = quartet(LAYOUTS[group.layout], quartet_model(group, arguments))
    audio = arguments.audio.read_bytes() if arguments.audio else b""
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(start) for name, start in starts.items()}
        servers = [Server(name, f"{each.url}/v1", audio=audio) for name, each in running.items()]
        for name, theirs in group.workloads.items():
            # llama.cpp makes at least two tiles of an image, so Quartet is sent two images of one tile.
            ours = replace(theirs, images=2 * theirs.images)
            for each in running.values():
                forget_peak(each.pid)
            result = take_turns(name, servers, [theirs, ours], arguments.rounds)
            peaks = [peak_bytes(each.pid) for each in running.values()]
            yield Row(group, name, result, peaks)
            if group.workloads is LONG:
                yield Row(group, "prompt of 8,000 tokens", judged_by(result, "first_p50", "s"), peaks)


def judged_by(result: Result, measure: str, unit: str) -> Result:
    """Returns the same runs, with a time as their figure."""
    headline = result.workload.headline._replace(measure=measure, unit=unit, more_is_better=False)
    return replace(result, workload=replace(result.workload, headline=headline))


def formatted(row: Row, machine: Machine, arguments: argparse.Namespace) -> str:
    """Formats each server's median, Quartet's ratio to the peer and its share of the ceiling, and the peaks."""
    result = row.result
    headline = result.workload.headline
    theirs, ours = (figure.median for name in result.runs if (figure := result.figure(name)))
    if row.group.gguf:
        ceiling = machine.ceiling(Shape.of(source_of(row.group, arguments), row.group.bits), result.workload)
    else:
        ceiling = machine.transcription_seconds()
    share = ours / ceiling if headline.more_is_better else ceiling / ours
    figures = [f"{number(figure)} {headline.unit.split()[0]}" for figure in (ours, theirs)]
    peaks = " / ".join(f"{peak / 1e6:,.0f}" for peak in reversed(row.peaks))
    label = row.group.label + (", split" if row.group.layout == "split" else "")
    cells = [label, row.name, *figures, ratio_text(result.ratio("Quartet")), f"{share:.0%}", peaks]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", type=Path, required=True, help="a folder of the files that the groups name")
    parser.add_argument("--llama-flags", default="-fa on --cache-ram 0", help="default: %(default)s")
    parser.add_argument("--whisper-python", help="for speech: a Python that has faster-whisper")
    parser.add_argument("--audio", type=Path, help="for speech: jfk.wav, from whisper.cpp's samples")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--layout", choices=LAYOUTS, help="default: each group's own")
    parser.add_argument("--plot", type=Path, help="a file for the plot of the gaps between tokens on mixed")
    arguments = parser.parse_args()
    if "speech" in arguments.groups and not (arguments.whisper_python and arguments.audio):
        parser.error("The speech group needs --whisper-python and --audio.")

    # A shared machine's speed drifts, so it is read between the groups, and its best readings set the ceilings.
    readings = [Machine.measured()]
    rows: list[Row] = []
    for group in map(GROUPS.__getitem__, arguments.groups):
        rows += measure(group._replace(layout=arguments.layout or group.layout), arguments)
        readings.append(Machine.measured())
    by_limit = list(zip(*readings, strict=True))
    for label, values in zip(("GB/s", "GFLOP/s", "GOP/s on bytes"), by_limit, strict=True):
        print(f"{min(values) / 1e9:.0f} to {max(values) / 1e9:.0f} {label}")
    print("\n| Model | Workload | Quartet | Peer | Ratio | Of limit | Peak MB, ours / peer's |\n" + "|---" * 7 + "|")
    for row in rows:
        print(formatted(row, Machine(*map(max, by_limit)), arguments))
        if row.name == "mixed" and arguments.plot:
            plot({row.name: row.result}, arguments.plot)


if __name__ == "__main__":
    main()
