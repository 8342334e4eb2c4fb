"""Measures `quartet serve` on a GPU as a client sees it, with `quartet bench`, on a checkpoint of random weights."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import tokenizers
import torch
import transformers
from gpu_engine import SHAPES
from servers import server

from quartet_operator.bench.inputs import WORDS

QUARTET = [sys.executable, "-m", "quartet_operator.cli"]
LAYOUTS = {"One pod": ["decode"], "Split": ["prefill", "decode"]}
LOADS = {
    "1 stream": {"concurrency": 1, "requests": 1},
    "16 streams": {"concurrency": 16, "requests": 16},
    "256 streams": {"concurrency": 256, "requests": 512},
    "A prompt of 2,000": {"concurrency": 1, "requests": 3, "prompt-tokens": 2000, "output-tokens": 2},
    "64 streams, prompts of 1,000": {"concurrency": 64, "requests": 128, "prompt-tokens": 1000},
}
FIGURES = {"output_tokens_per_second": 1, "first_p50": 1000, "gap_p50": 1000, "gap_p99": 1000}


def save_model(folder: Path, shape: str, device: torch.device) -> None:
    """Each of the tokenizer's tokens is one word."""
    config = transformers.LlamaConfig(**asdict(SHAPES[shape]), max_position_embeddings=8192, eos_token_id=None)
    with device:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = [*WORDS, *(f"w{number}" for number in range(len(WORDS), config.vocab_size))]
    ids = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, words[-1]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)
    torch.cuda.empty_cache()


def bench(url: str, options: dict[str, int], report: Path) -> list[str]:
    """Returns the `FIGURES` of one load, each as the median of its rounds."""
    flags = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run([*QUARTET, "bench", url, "-w", "batch", *flags, f"--json={report}"], check=True, stdout=sys.stderr)
    (result,) = json.loads(report.read_text())["batch"]["servers"].values()
    rounds = result["rounds"]
    if any(figures["failed"] for figures in rounds):
        raise RuntimeError("Some requests have failed.")
    return [f"{unit * statistics.median(each[name] or 0 for each in rounds):.1f}" for name, unit in FIGURES.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--answer-tokens", type=int, default=128)
    arguments = parser.parse_args()
    print("| Layout | Load | Tokens a second | First token, ms | Gap, ms | Its 99th percentile |\n" + "|---" * 6 + "|")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_model(folder / "model", arguments.shape, arguments.device)
        for layout, roles in LAYOUTS.items():
            model: dict[str, object] = {"name": "model", "uri": f"file://{folder}/model"}
            if len(roles) > 1 and torch.cuda.device_count() == 1:
                model["kvCache"] = {"size": "16Gi"}  # or the pod that loads first would take most of the GPU
            spec = {"device": arguments.device.type, "models": [model]}
            resource = {"apiVersion": "quartet.dev/v1alpha1", "kind": "ModelDeployment", "metadata": {"name": "bench"}}
            pods = {role: {"maxBatchSize": 256, "maxWaiting": 256} for role in roles}
            (folder / "manifest").write_text(json.dumps({**resource, "spec": spec | pods}))
            start = time.perf_counter()
            with server([*QUARTET, "serve", "-f", str(folder / "manifest")]) as running:
                print(f"| {layout} | Ready after {time.perf_counter() - start:.0f} s | | | | |", flush=True)
                for load, options in LOADS.items():
                    options = {"rounds": arguments.rounds, "output-tokens": arguments.answer_tokens} | options
                    print(
                        f"| {layout} | {load} | {' | '.join(bench(running.url, options, folder / 'report'))} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
