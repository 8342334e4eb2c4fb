"""From logits to tokens. Penalties come before the temperature and the filters, as in transformers."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quartet_server.kernels import sampling as sampling_kernels
from quartet_server.kernels.transfer import upload
from quartet_server.wire.messages import Logprobs, Sampling

COLDEST = 1e-5  # a temperature under this is greedy


class SamplingRow(NamedTuple):
    options: Sampling
    tokens: list[int]
    prompt_length: int


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so any pod can go on with a generation."""
    digest = hashlib.blake2b(f"{seed % 2**64}:{position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def sample(logits: Tensor, draws: list[SamplingRow]) -> Tensor:
    """One token for each row of float32 `logits`, which it spoils. They stay on its device."""
    for row, draw in enumerate(draws):
        _penalise(logits, row, draw)
    return sampling_kernels.sample(logits, [sampling_params(draw.options, len(draw.tokens)) for draw in draws])


def sampling_params(options: Sampling, position: int) -> sampling_kernels.SamplingParams:
    if options.temperature < COLDEST:
        return sampling_kernels.SamplingParams(0)
    return sampling_kernels.SamplingParams(
        options.temperature, options.top_k, options.top_p, options.min_p, uniform(options.seed, position)
    )


def add_bias(logits: Tensor, bias: dict[int, float]) -> None:
    """To one row, in place."""
    if bias:
        logits.index_add_(
            0, *(upload(torch.tensor(list(it)), logits.device) for it in (bias, map(float, bias.values())))
        )


def logprobs(logits: Tensor, token: int, top: int, reported: Sequence[int] = ()) -> Logprobs:
    """Of one row."""
    scores = logits.log_softmax(-1)
    values, ids = scores.topk(min(top, len(scores)))
    named = [*zip(ids.tolist(), values.tolist(), strict=True), *((it, float(scores[it])) for it in reported)]
    return Logprobs(float(scores[token]), named)


def _penalise(logits: Tensor, row: int, draw: SamplingRow) -> None:
    """The repetition penalty counts the prompt, as in transformers. The other two do not, as at OpenAI."""
    options = draw.options
    if options.repetition_penalty != 1:
        seen = upload(torch.tensor(list(set(draw.tokens))), logits.device)
        scores = logits[row, seen]
        penalised = torch.where(scores < 0, scores * options.repetition_penalty, scores / options.repetition_penalty)
        logits[row, seen] = penalised.nan_to_num(neginf=-torch.inf)
    if (options.presence_penalty or options.frequency_penalty) and len(draw.tokens) > draw.prompt_length:
        found = torch.tensor(draw.tokens[draw.prompt_length :]).unique(return_counts=True)
        seen, counts = (upload(it, logits.device) for it in found)
        logits[row, seen] -= options.presence_penalty + options.frequency_penalty * counts
