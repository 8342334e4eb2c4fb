"""Measures Quartet, in one pod and split, beside llama.cpp and faster-whisper: the same weights, over HTTP, in turn."""

import argparse
import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ceilings import Machine
from servers import LAYOUTS, TEXT_MODEL, VISION_MODEL, quartet, server
from side_by_side import take_turns

from quartet_operator.bench.client import Server
from quartet_operator.bench.plot import plot
from quartet_operator.bench.report import Result, number, ratio_text
from quartet_operator.bench.workloads import WORKLOADS

WHISPER = "openai/whisper-tiny"


class Group(NamedTuple):
    """Workloads that share a model, and so one set of servers."""

    model: dict[str, Any]
    """Quartet's entry of `spec.models`."""
    workloads: list[str]
    gguf: str | None
    """llama.cpp's file of the same weights. Without one, the peer is faster-whisper."""


GROUPS = {
    "text": Group({"uri": f"hf://{TEXT_MODEL}"}, ["single", "batch", "prompt"], "lm-f16.gguf"),
    "vision": Group({"uri": f"hf://{VISION_MODEL}"}, ["image", "mixed"], "vlm-f16.gguf"),
    "speech": Group({"uri": f"hf://{WHISPER}"}, ["transcribe"], None),
    "int8": Group({"uri": f"hf://{TEXT_MODEL}", "quantization": "int8"}, ["single", "batch"], "lm-q8_0.gguf"),
}


def llama_command(group: Group, arguments: argparse.Namespace) -> list[str]:
    command = [arguments.llama_server, "-m", f"{arguments.gguf}/{group.gguf}"]
    if "image" in group.workloads:
        command += ["--mmproj", f"{arguments.gguf}/mmproj-{group.gguf}"]
    return [*command, "--host", "127.0.0.1", *shlex.split(arguments.llama_flags)]


def results(group: Group, arguments: argparse.Namespace) -> Iterator[tuple[str, Result]]:
    """Starts the peer and both of Quartet's layouts, and yields each workload's name and result."""
    if group.gguf:
        starts = {"llama.cpp": server(llama_command(group, arguments), "/health")}
    else:
        script = Path(__file__).with_name("whisper_peer.py")
        starts = {"faster-whisper": server([arguments.whisper_python, str(script), WHISPER], "/v1/models")}
    starts |= {layout: quartet(roles, group.model) for layout, roles in LAYOUTS.items()}
    audio = arguments.audio.read_bytes()
    with contextlib.ExitStack() as stack:
        servers = [Server(name, f"{stack.enter_context(start).url}/v1", audio=audio) for name, start in starts.items()]
        for name in group.workloads:
            theirs = WORKLOADS[name]
            # llama.cpp makes at least two tiles of an image, so Quartet is sent two images of one tile.
            ours = replace(theirs, images=2 * theirs.images)
            yield name, take_turns(name, servers, [theirs, *[ours] * len(LAYOUTS)], arguments.rounds)


def by_total_time(result: Result) -> Result:
    """Returns the same runs, with the time that a whole round took as their figure."""
    headline = result.workload.headline._replace(measure="seconds")
    return replace(result, workload=replace(result.workload, headline=headline))


def row(label: str, result: Result, ceiling: float | None = None) -> str:
    """Formats each server's median and, for Quartet, its ratio to the peer and its share of the machine's ceiling."""
    headline = result.workload.headline
    cells = [label]
    for name in result.runs:
        figure = result.figure(name)
        assert figure is not None
        cells.append(f"{number(figure.median)} {headline.unit.split()[0]}")
        if name not in LAYOUTS:
            continue
        cells.append(ratio_text(result.ratio(name)))
        if ceiling is None:
            cells.append("")
        else:
            share = figure.median / ceiling if headline.more_is_better else ceiling / figure.median
            cells.append(f"{share:.0%}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", required=True, help="a folder of lm-f16, lm-q8_0, vlm-f16 and mmproj-vlm-f16.gguf")
    parser.add_argument(
        "--llama-flags", default="-t 2 -np 16 -c 40960 -fa on --cache-ram 0", help="default: %(default)s"
    )
    parser.add_argument("--whisper-python", required=True, help="a Python that has faster-whisper")
    parser.add_argument("--audio", type=Path, required=True, help="jfk.wav, from whisper.cpp's samples")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--plot", type=Path, help="a file for the plot of the gaps between tokens on mixed")
    arguments = parser.parse_args()

    # A shared machine's speed drifts, so it is read between the groups, and its best readings set the ceilings.
    readings = [Machine.measured()]
    measured: list[tuple[str, bool, Result]] = []
    for group in arguments.groups:
        measured += [(name, group == "int8", result) for name, result in results(GROUPS[group], arguments)]
        readings.append(Machine.measured())
    bandwidths = [reading.bytes_a_second for reading in readings]
    arithmetic = [reading.operations_a_second for reading in readings]
    machine = Machine(max(bandwidths), max(arithmetic))

    print(f"Bandwidth: {min(bandwidths) / 1e9:.0f} to {max(bandwidths) / 1e9:.0f} GB/s")
    print(f"Arithmetic: {min(arithmetic) / 1e9:.0f} to {max(arithmetic) / 1e9:.0f} GFLOP/s")
    print("\n| Workload | Peer | One pod | Ratio | Of limit | Split | Ratio | Of limit |\n" + "|---" * 8 + "|")
    for name, int8, result in measured:
        print(row(f"{name}, int8" if int8 else name, result, machine.ceiling(name, int8)))
        if name == "mixed":
            print(row("mixed, total time", by_total_time(result)))
            if arguments.plot:
                plot({name: result}, arguments.plot)


if __name__ == "__main__":
    main()
