"""Quartet, in one pod and split, beside llama.cpp and faster-whisper: the same weights, over HTTP, taking turns."""

import argparse
import asyncio
import contextlib
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ceilings import Machine
from servers import LAYOUTS, TEXT_MODEL, VISION_MODEL, quartet, server

from quartet_operator.bench.client import Server
from quartet_operator.bench.load import compare
from quartet_operator.bench.measures import Limits
from quartet_operator.bench.plot import plot
from quartet_operator.bench.report import Result, number, ratio_text
from quartet_operator.bench.workloads import WORKLOADS

WHISPER = "openai/whisper-tiny"
GROUPS: dict[str, tuple[dict[str, Any], list[str]]] = {
    "text": ({"uri": f"hf://{TEXT_MODEL}"}, ["single", "batch", "prompt"]),
    "vision": ({"uri": f"hf://{VISION_MODEL}"}, ["image", "mixed"]),
    "speech": ({"uri": f"hf://{WHISPER}"}, ["transcribe"]),
    "int8": ({"uri": f"hf://{TEXT_MODEL}", "quantization": "int8"}, ["single", "batch"]),
}


def peer_command(group: str, arguments: argparse.Namespace) -> list[str]:
    if group == "speech":
        return [arguments.whisper_python, str(Path(__file__).with_name("whisper_peer.py")), WHISPER]
    file = {"text": "lm-f16.gguf", "vision": "vlm-f16.gguf", "int8": "lm-q8_0.gguf"}[group]
    tower = ["--mmproj", f"{arguments.gguf}/mmproj-{file}"] if group == "vision" else []
    return [
        arguments.llama_server,
        "-m",
        f"{arguments.gguf}/{file}",
        *tower,
        "--host",
        "127.0.0.1",
        *shlex.split(arguments.llama_flags),
    ]


def results(group: str, arguments: argparse.Namespace) -> Iterator[tuple[str, Result]]:
    model, names = GROUPS[group]
    with contextlib.ExitStack() as stack:
        peer = "faster-whisper" if group == "speech" else "llama.cpp"
        started = {peer: server(peer_command(group, arguments), "/v1/models" if group == "speech" else "/health")}
        started |= {name: quartet(roles, model) for name, roles in LAYOUTS.items()}
        audio = arguments.audio.read_bytes()
        servers = [Server(name, f"{stack.enter_context(it)[0]}/v1", audio=audio) for name, it in started.items()]
        for name in names:
            # llama.cpp makes at least two tiles of an image, so Quartet is sent two images of one tile.
            ours = replace(theirs := WORKLOADS[name], images=2 * theirs.images)
            runs = asyncio.run(compare(servers, [theirs, *[ours] * len(LAYOUTS)], arguments.rounds))
            result = Result(ours, runs, Limits())
            for it in runs:
                if errors := result.errors(it):
                    raise RuntimeError(f"{it} failed on {name}: {errors[0]}")
                done = [(r.prompt_tokens, r.output_tokens, round(r.seconds, 2)) for r in result.rounds(it)]
                print(f"{name}, {it}: tokens in, out and seconds: {done}", file=sys.stderr)
            yield name, result


def row(label: str, result: Result, ceiling: float, measure: str | None = None) -> str:
    if measure:
        result = replace(
            result, workload=replace(result.workload, headline=result.workload.headline._replace(measure=measure))
        )
    headline, cells = result.workload.headline, [label]
    for name in result.runs:
        figure = result.figure(name)
        assert figure is not None
        cells.append(f"{number(figure.median)} {headline.unit.split()[0]}")
        if name in LAYOUTS:
            share = figure.median / ceiling if headline.more_is_better else ceiling / figure.median
            cells += [ratio_text(result.ratio(name)), f"{share:.0%}" if ceiling else ""]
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
    parser.add_argument("--plot", type=Path, help="of the gaps on mixed")
    arguments = parser.parse_args()

    readings, found = [Machine.measured()], dict[tuple[str, bool], Result]()
    for group in arguments.groups:
        found |= {(name, group == "int8"): result for name, result in results(group, arguments)}
        readings.append(Machine.measured())
    machine = Machine(*map(max, zip(*readings, strict=True)))
    for name, unit, values in zip(
        ("Bandwidth", "Arithmetic"), ("GB/s", "GFLOP/s"), zip(*readings, strict=True), strict=True
    ):
        print(f"{name}: {min(values) / 1e9:.0f} to {max(values) / 1e9:.0f} {unit}")
    print("\n| Workload | Peer | One pod | Ratio | Of limit | Split | Ratio | Of limit |\n" + "|---" * 8 + "|")
    for (name, int8), result in found.items():
        print(row(f"{name}, int8" if int8 else name, result, machine.ceiling(name, int8)))
        if name == "mixed":
            print(row("mixed, total time", result, 0, "seconds"))
            if arguments.plot:
                plot({name: result}, arguments.plot)


if __name__ == "__main__":
    main()
