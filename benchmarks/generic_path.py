"""Compares the generic path with the fused one, on one model that can take both."""

import argparse
import contextlib
import json
import tempfile
from pathlib import Path

from servers import LAYOUTS, TEXT_MODEL, quartet
from side_by_side import take_turns

from quartet_operator.bench.client import Server
from quartet_operator.bench.report import number, ratio_text
from quartet_operator.bench.workloads import WORKLOADS
from quartet_server.contract.settings import HubSource
from quartet_server.storage.download import fetch


def as_granite(source: Path, folder: Path) -> None:
    """Granite is Llama with four multipliers, and takes the generic path. With these values it computes the same."""
    for file in source.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file)
    config = json.loads((source / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    config |= {
        "model_type": "granite",
        "architectures": ["GraniteForCausalLM"],
        "attention_multiplier": head_size**-0.5,
    }
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    source = fetch(HubSource(repo=TEXT_MODEL))
    with contextlib.ExitStack() as stack:
        relabelled = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        as_granite(source, relabelled)
        servers = []
        for name, uri in {"fused": f"hf://{TEXT_MODEL}", "generic": f"file://{relabelled}"}.items():
            running = stack.enter_context(quartet(LAYOUTS["one pod"], {"name": "model", "uri": uri}))
            servers.append(Server(name, f"{running.url}/v1"))
        print("| Workload | Fused | Generic | Ratio |\n|---|---|---|---|")
        for name in ("single", "batch"):
            result = take_turns(name, servers, [WORKLOADS[name]] * 2, rounds)
            figures = [f"{number(figure.median)} tok/s" for path in result.runs if (figure := result.figure(path))]
            print(f"| {name} | {' | '.join(figures)} | {ratio_text(result.ratio('generic'))} |")


if __name__ == "__main__":
    main()
