"""From logits to tokens. The filters run in transformers' order: penalties, temperature, top-k, top-p, min-p."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quartet_server.wire.messages import Logprobs, Sampling

COLDEST = 1e-5  # a temperature under this is greedy
FIRST_CANDIDATES = 128  # top-p nearly always ends among these, which spares sorting the vocabulary


class Draw(NamedTuple):
    options: Sampling
    tokens: list[int]
    prompt_length: int


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so any pod can go on with a generation."""
    digest = hashlib.blake2b(f"{seed % 2**64}:{position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def sample(logits: Tensor, draws: list[Draw]) -> list[int]:
    """One token for each row of float32 `logits`, which it spoils."""
    for row, draw in enumerate(draws):
        _penalise(logits, row, draw)
    # numpy's argmax is vectorised, and torch's, on the CPU, is not.
    tokens: list[int] = (logits.numpy() if logits.is_cpu else logits).argmax(-1).tolist()
    if warm := [row for row, draw in enumerate(draws) if draw.options.temperature >= COLDEST]:
        cumulative = weights(logits[warm], [draws[row].options for row in warm]).cumsum(-1, dtype=torch.float64)
        points = cumulative.new_tensor([[uniform(draws[row].options.seed, len(draws[row].tokens))] for row in warm])
        drawn = torch.searchsorted(cumulative, points * cumulative[:, -1:], right=True).flatten()
        for row, token in zip(warm, drawn.clamp(max=logits.shape[1] - 1).tolist(), strict=True):
            tokens[row] = token
    return tokens


def add_bias(logits: Tensor, bias: dict[int, float]) -> None:
    """To one row, in place."""
    if bias:
        logits[list(bias)] += logits.new_tensor(list(bias.values()))


def logprobs(logits: Tensor, token: int, top: int, reported: Sequence[int] = ()) -> Logprobs:
    """Of one row."""
    scores = logits.log_softmax(-1)
    values, ids = scores.topk(min(top, len(scores)))
    named = [*zip(ids.tolist(), values.tolist(), strict=True), *((it, float(scores[it])) for it in reported)]
    return Logprobs(float(scores[token]), named)


def weights(logits: Tensor, options: list[Sampling]) -> Tensor:
    """Each token's chance, up to a factor for each row; zero for those that are filtered out."""
    temperature, min_p = logits.new_tensor([[o.temperature, o.min_p] for o in options]).T[..., None]
    chances: Tensor = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp_()  # so the best token's is 1
    floor = min_p.clone()
    if cut := [row for row, o in enumerate(options) if 0 < o.top_k < logits.shape[1] or o.top_p < 1]:
        floor[cut] = torch.maximum(floor[cut], _least_kept(chances[cut], [options[row] for row in cut]))
    elif not any(o.min_p for o in options):
        return chances
    return chances.masked_fill_(chances < floor, 0)


def _least_kept(chances: Tensor, options: list[Sampling]) -> Tensor:
    """The smallest chance that top-k and then top-p leave in each row."""
    vocabulary = chances.shape[1]
    limits = [o.top_k if 0 < o.top_k < vocabulary else vocabulary for o in options]
    top_k = torch.tensor(limits, device=chances.device)[:, None]
    top_p = torch.tensor([[o.top_p] for o in options], dtype=torch.float64, device=chances.device)
    everything = chances.sum(-1, keepdim=True, dtype=torch.float64)
    count = max([FIRST_CANDIDATES, *(limit for limit in limits if limit < vocabulary)])
    while True:
        count = min(count, vocabulary)
        best = chances.topk(count).values
        cumulative = best.cumsum(-1, dtype=torch.float64)
        total = torch.where(top_k < vocabulary, cumulative.gather(1, top_k.clamp(max=count) - 1), everything)
        last = torch.minimum(torch.searchsorted(cumulative, top_p * total), top_k - 1)
        if int(last.max()) < count:
            return best.gather(1, last)
        count *= 16


def _penalise(logits: Tensor, row: int, draw: Draw) -> None:
    """The repetition penalty counts the prompt, as in transformers. The other two do not, as at OpenAI."""
    options = draw.options
    if options.repetition_penalty != 1:
        seen = torch.tensor(list(set(draw.tokens)), device=logits.device)
        scores = logits[row, seen]
        penalised = torch.where(scores < 0, scores * options.repetition_penalty, scores / options.repetition_penalty)
        logits[row, seen] = penalised.nan_to_num(neginf=-torch.inf)
    if (options.presence_penalty or options.frequency_penalty) and len(draw.tokens) > draw.prompt_length:
        seen, counts = torch.tensor(draw.tokens[draw.prompt_length :], device=logits.device).unique(return_counts=True)
        logits[row, seen] -= options.presence_penalty + options.frequency_penalty * counts
