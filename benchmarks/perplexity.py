"""Perplexity at 16 bits and in int8, on the prose of Python's language reference, which every Python carries."""

import argparse
import math
from pydoc_data.topics import topics

import torch
from servers import TEXT_MODEL

from quartet_server.contract.settings import HubSource
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.decoder import Decoder, Step
from quartet_server.kernels.batch import Batch, Span
from quartet_server.kernels.choice import select_backend
from quartet_server.kernels.int8 import Int8
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.registry import family_of
from quartet_server.models.weights import Weights
from quartet_server.storage.download import fetch

TOKENS, TEXTS = 512, 32


def loss(decoder: Decoder, ids: torch.Tensor) -> float:
    backend, places = decoder.backend, torch.arange(len(ids) - 1)
    pages = math.ceil(len(places) / backend.page_size)
    step = Step(ids[:-1], places, Batch([Span(range(pages), len(places), len(places))], backend.page_size), places)
    logits = decoder.forward(step, backend.pool(decoder.kv_shape, pages, backend.kv_dtype))
    return float(torch.nn.functional.cross_entropy(logits, ids[1:]))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=TEXT_MODEL)
    checkpoint = Checkpoint(fetch(HubSource(repo=parser.parse_args().model)))
    tokenizer, part = load_tokenizer(checkpoint), family_of(checkpoint).decoder
    assert part is not None
    encoded = (tokenizer.encode(" ".join(text.split()[: 2 * TOKENS])) for text in topics.values())
    texts = [torch.tensor(ids[:TOKENS]) for ids in encoded if len(ids) >= TOKENS][:TEXTS]
    found = []
    for int8 in (None, Int8()):
        decoder = part.load(
            Weights(
                checkpoint, select_backend(torch.device("cpu"), None, checkpoint.dtype, int8), TensorParallelGroup()
            )
        )
        found.append(math.exp(sum(loss(decoder, ids) for ids in texts) / len(texts)))
    print(
        f"{len(texts) * TOKENS} tokens. 16 bits: {found[0]:.3f}. int8: {found[1]:.3f} ({found[1] / found[0] - 1:+.2%})."
    )


if __name__ == "__main__":
    main()
