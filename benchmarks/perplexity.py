"""Measures perplexity at 16 bits, in int8 and in int4, on Python's language reference, which every Python carries."""

import argparse
import math
from pydoc_data.topics import topics

import torch
from servers import TEXT_MODEL

from quartet_server.contract.settings import HubSource
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.decoder import Decoder, Step
from quartet_server.engine.kvcache.memory import KvCache
from quartet_server.engine.kvcache.spec import KvSpec
from quartet_server.kernels.batch import Batch, Span
from quartet_server.kernels.choice import select_backend
from quartet_server.kernels.int4 import Int4
from quartet_server.kernels.int8 import Int8
from quartet_server.kernels.rounding import Rounding
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.registry import family_of
from quartet_server.models.weights import Weights
from quartet_server.storage.download import fetch

TEXTS = 32
TOKENS_A_TEXT = 512


def loss(decoder: Decoder, ids: torch.Tensor) -> float:
    """Returns the mean cross-entropy of each next token, from one step over the whole text."""
    backend = decoder.backend
    rows = len(ids) - 1
    positions = torch.arange(rows)
    pages = math.ceil(rows / backend.page_size)
    batch = Batch([Span(range(pages), rows, rows)], backend.page_size)
    spec = KvSpec(decoder.cache_shape, backend.kv_dtype, backend.page_size, ranks=1, step_tokens=rows)
    logits = decoder.forward(Step(ids[:-1], positions, batch, positions), KvCache(backend, spec, pages))
    return float(torch.nn.functional.cross_entropy(logits, ids[1:]))


def perplexity(checkpoint: Checkpoint, texts: list[torch.Tensor], rounding: Rounding | None) -> float:
    part = family_of(checkpoint).decoder
    assert part is not None
    backend = select_backend(torch.device("cpu"), None, checkpoint.dtype, rounding)
    decoder = part.load(Weights(checkpoint, backend, TensorParallelGroup()))
    return math.exp(sum(loss(decoder, ids) for ids in texts) / len(texts))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=TEXT_MODEL)
    checkpoint = Checkpoint(fetch(HubSource(repo=parser.parse_args().model)))
    tokenizer = load_tokenizer(checkpoint)
    encoded = (tokenizer.encode(" ".join(text.split()[: 2 * TOKENS_A_TEXT])) for text in topics.values())
    texts = [torch.tensor(ids[:TOKENS_A_TEXT]) for ids in encoded if len(ids) >= TOKENS_A_TEXT][:TEXTS]
    plain = perplexity(checkpoint, texts, None)
    print(f"{len(texts) * TOKENS_A_TEXT} tokens. 16 bits: {plain:.3f}.")
    for name, rounding in (("int8", Int8()), ("int4", Int4()), ("int4 but for embed_tokens", Int4(("embed_tokens",)))):
        quantized = perplexity(checkpoint, texts, rounding)
        print(f"{name}: {quantized:.3f} ({quantized / plain - 1:+.2%}).")


if __name__ == "__main__":
    main()
