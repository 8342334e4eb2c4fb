"""From logits to tokens. Penalties come before the temperature and the filters, as in transformers."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quartet_server.kernels import sampling as sampling_kernels
from quartet_server.kernels.transfer import upload
from quartet_server.wire.messages import Logprobs, Sampling

MIN_TEMPERATURE = 1e-5  # a temperature under this is greedy


class SamplingRow(NamedTuple):
    """What sampling needs to know of one row's sequence."""

    options: Sampling
    tokens: list[int]
    """The prompt, and the answer so far."""
    prompt_length: int


def uniform(seed: int, position: int) -> float:
    """Returns a number in [0, 1) that depends on nothing else, so that any pod can go on with a generation."""
    digest = hashlib.blake2b(b"%d:%d" % (seed % 2**64, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53  # a float has 53 bits


def sample(logits: Tensor, rows: list[SamplingRow]) -> Tensor:
    """Returns one token for each row of float32 `logits`, or `NO_TOKEN`, on their device. It overwrites them."""
    for index, row in enumerate(rows):
        options = row.options
        if options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty:
            _apply_penalties(logits, index, row)
    return sampling_kernels.sample(logits, [sampling_params(row.options, len(row.tokens)) for row in rows])


def sampling_params(options: Sampling, position: int) -> sampling_kernels.SamplingParams:
    """Returns what the kernel needs to sample the token at this position, its random number included."""
    if options.temperature < MIN_TEMPERATURE:
        return sampling_kernels.SamplingParams(0)
    return sampling_kernels.SamplingParams(
        options.temperature, options.top_k, options.top_p, options.min_p, uniform(options.seed, position)
    )


def add_bias(logits: Tensor, bias: dict[int, float]) -> None:
    """Adds a request's `logit_bias` to one row of logits, in place."""
    if not bias:
        return
    token_ids = upload(torch.tensor(list(bias)), logits.device)
    amounts = upload(torch.tensor([float(amount) for amount in bias.values()]), logits.device)
    logits.index_add_(0, token_ids, amounts)


def rule_out(logits: Tensor, tokens: Sequence[int]) -> None:
    """Rules tokens out of one row, in place, unless no other is left, as when a grammar has come to its end."""
    token_ids = torch.tensor([token for token in tokens if token < len(logits)], dtype=torch.int64)
    without = logits.index_fill(0, upload(token_ids, logits.device), -torch.inf)
    logits.copy_(without.where((without > -torch.inf).any(), logits))


def logprobs(logits: Tensor, token: int, top: int, reported: Sequence[int] = ()) -> Logprobs:
    """Returns from one row the log-probabilities of `token`, of the `top` likeliest tokens and of those `reported`."""
    scores = logits.log_softmax(-1)
    top_scores, top_ids = scores.topk(min(top, len(scores)))
    alternatives = list(zip(top_ids.tolist(), top_scores.tolist(), strict=True))
    alternatives += [(token_id, float(scores[token_id])) for token_id in reported]
    return Logprobs(float(scores[token]), alternatives)


def _apply_penalties(logits: Tensor, index: int, row: SamplingRow) -> None:
    """The repetition penalty counts the prompt, as in transformers. The other two do not, as at OpenAI."""
    options = row.options
    if options.repetition_penalty != 1:
        seen = upload(torch.tensor(list(set(row.tokens))), logits.device)
        scores = logits[index, seen]
        penalised = torch.where(scores < 0, scores * options.repetition_penalty, scores / options.repetition_penalty)
        logits[index, seen] = penalised.nan_to_num().where(scores.isfinite(), scores)
    if (options.presence_penalty or options.frequency_penalty) and len(row.tokens) > row.prompt_length:
        seen, counts = torch.tensor(row.tokens[row.prompt_length :]).unique(return_counts=True)
        seen = upload(seen, logits.device)
        counts = upload(counts, logits.device)
        logits[index, seen] -= options.presence_penalty + options.frequency_penalty * counts
