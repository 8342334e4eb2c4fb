"""Measures perplexity at each width of weights, activations and KV, on the language reference that Python carries.

The text is cut as llama.cpp's `llama-perplexity` cuts it, so that both programs score the same tokens.
"""

import argparse
import math
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from servers import TEXT_MODEL

from quartet_server.contract.settings import HubSource
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.decoder import Decoder, Step
from quartet_server.engine.kvcache.memory import KvCache
from quartet_server.engine.kvcache.spec import KvSpec
from quartet_server.kernels.batch import Batch, Span
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.native import NativeBackend
from quartet_server.kernels.fp8 import FP8
from quartet_server.kernels.int4 import Int4
from quartet_server.kernels.int8 import Int8
from quartet_server.kernels.narrowing import Narrowing
from quartet_server.kernels.rounding import Rounding
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.opening import open_checkpoint
from quartet_server.models.registry import family_of
from quartet_server.models.weights import Weights
from quartet_server.storage.download import fetch

CHUNK_TOKENS = 512
"""Only the second half of each chunk is scored."""
WORDS_A_TOPIC = 400


class Mode(NamedTuple):
    rounding: Rounding | None = None
    narrowing: Narrowing = Narrowing.NONE
    kv_dtype: torch.dtype = torch.float16


MODES = {
    "16 bits": Mode(),
    "bfloat16": Mode(narrowing=Narrowing.BFLOAT16),
    "fp8 KV": Mode(kv_dtype=FP8),
    "int8": Mode(Int8(), Narrowing.INT8),
    "int8, wide": Mode(Int8()),
    "int4": Mode(Int4(), Narrowing.INT8),
    "int4, wide": Mode(Int4()),
}


def scored_logits(decoder: Decoder, ids: torch.Tensor, kv_dtype: torch.dtype) -> torch.Tensor:
    """Returns the logits that predict the tokens after a chunk's middle one, from one step over the whole chunk."""
    backend = decoder.backend
    rows = len(ids) - 1
    positions = torch.arange(rows)
    pages = math.ceil(rows / backend.page_size)
    batch = Batch([Span(range(pages), rows, rows)], backend.page_size)
    spec = KvSpec(decoder.cache_shape, kv_dtype, backend.page_size, ranks=1, step_tokens=rows)
    step = Step(ids[:-1], positions, batch, positions[CHUNK_TOKENS // 2 :])
    return decoder.forward(step, KvCache(backend, spec, pages))


def score(path: Path, chunks: torch.Tensor, mode: Mode) -> tuple[float, torch.Tensor]:
    """Returns the perplexity, and the first chunk's logits."""
    checkpoint = open_checkpoint(path)
    part = family_of(checkpoint).decoder
    instruction_set = library.best()
    assert part is not None
    assert instruction_set is not None
    backend = NativeBackend(instruction_set, None, mode.rounding, mode.narrowing)
    decoder = part.load(Weights(checkpoint, backend, TensorParallelGroup()))
    losses = []
    for ids in reversed(chunks):
        logits = scored_logits(decoder, ids, mode.kv_dtype)
        losses.append(float(torch.nn.functional.cross_entropy(logits, ids[CHUNK_TOKENS // 2 + 1 :])))
    return math.exp(sum(losses) / len(losses)), logits


def llama_perplexity(program: str, gguf: Path, text: str, chunks: int) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        options = ["-c", str(CHUNK_TOKENS), "-b", str(CHUNK_TOKENS), "--chunks", str(chunks), "--no-escape"]
        command = [program, "-m", str(gguf), "-f", file.name, *options]
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    return float(re.findall(r"PPL = ([\d.]+)", output)[-1])


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=TEXT_MODEL)
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--modes", nargs="*", choices=MODES, default=list(MODES))
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="files of the same model")
    parser.add_argument("--llama-perplexity", help="llama.cpp's program, which then scores those files too")
    arguments = parser.parse_args()
    folder = fetch(HubSource(repo=arguments.model))
    text = "\n\n".join(" ".join(topic.split()[:WORDS_A_TOPIC]) for topic in topics.values())
    ids = load_tokenizer(open_checkpoint(folder)).encode(text, add_special_tokens=False)
    chunks = torch.tensor(ids[: arguments.chunks * CHUNK_TOKENS]).view(arguments.chunks, CHUNK_TOKENS)

    runs = {"16 bits": (folder, Mode())} | {name: (folder, MODES[name]) for name in arguments.modes}
    runs |= {file.name: (file, Mode(narrowing=Narrowing.INT8)) for file in arguments.gguf}
    print("| Weights | Perplexity | Change | Change of a logit, mean and largest | llama.cpp |\n" + "|---" * 5 + "|")
    baseline = None
    for name, (path, mode) in runs.items():
        perplexity, logits = score(path, chunks, mode)
        baseline = baseline or (perplexity, logits)
        moved = (logits - baseline[1]).abs()
        peer = ""
        if path != folder and arguments.llama_perplexity:
            peer = f"{llama_perplexity(arguments.llama_perplexity, path, text, arguments.chunks):.3f}"
        change = f"{perplexity / baseline[0] - 1:+.2%} | {moved.mean():.3f}, {moved.max():.2f}"
        print(f"| {name} | {perplexity:.3f} | {change} | {peer} |", flush=True)


if __name__ == "__main__":
    main()
