"""From a forward pass's outputs to what each sequence generates next. The arithmetic is in `sampling`."""

from collections.abc import Callable, Set
from typing import NamedTuple, Protocol

from torch import Tensor

from quartet_server.engine.decoder import Decoder
from quartet_server.engine.generation import sampling
from quartet_server.engine.generation.grammar import GrammarCompiler
from quartet_server.engine.generation.sampling import SamplingRow
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.engine.runner import not_finite
from quartet_server.kernels.sampling import NO_TOKEN, without_nan
from quartet_server.kernels.transfer import download
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Tokens


class SampledTokens(NamedTuple):
    """A step's tokens, which may still be on their way from the device."""

    wait: Callable[[], list[Tokens | ServingError]]
    """Waits for the device, and returns for each sequence one token, or why it cannot go on."""
    ids: Tensor | None = None
    """The same tokens, on the device, if they are all that the next step needs. Some may be `NO_TOKEN`."""


class Sampler(Protocol):
    """Decides what a decoder generates: tokens of text (`TokenSampler`), or frames of speech (`FrameSampler`)."""

    def prepare(self, sequence: Sequence) -> None:
        """Gives a new sequence what it needs. Raises `ServingError` if it cannot be generated."""

    def sample(self, sequences: list[Sequence], outputs: Tensor) -> SampledTokens:
        """Samples from one row of `outputs` for each sequence. A step that is repeated calls this again."""

    def accept(self, sequence: Sequence, token: Tokens) -> bool:
        """Takes note of the token just appended to a sequence, and returns whether the answer ends with it."""


class TokenSampler:
    """Samples tokens from logits, under each request's bias, grammar and sampling options."""

    def __init__(self, decoder: Decoder, end_tokens: Set[int], grammars: GrammarCompiler | None = None) -> None:
        self._decoder = decoder
        self._end_tokens = end_tokens
        self._grammars = grammars

    def prepare(self, sequence: Sequence) -> None:
        generation = sequence.generation
        vocabulary = self._decoder.vocabulary
        biased = [*generation.sampling.logit_bias, *generation.reported]
        for param, tokens in (("logit_bias", biased), ("stop_token_ids", generation.stop_tokens)):
            if any(not 0 <= token < vocabulary for token in tokens):
                message = f"`{param}` names a token that the model lacks. Its ids end at {vocabulary - 1}."
                raise ServingError(400, message, code="invalid_value", param=param)
        if generation.grammar is not None:
            if self._grammars is None or not self._end_tokens:
                raise ServingError(400, "The model has no end token, so its answers cannot be held to a format.")
            sequence.matcher = self._grammars.matcher(generation.grammar, generation.generated)

    def sample(self, sequences: list[Sequence], outputs: Tensor) -> SampledTokens:
        logits = outputs.float()
        raw_logits: dict[Sequence, Tensor] = {}  # log-probabilities are the model's own, before any bias or penalty
        errors: dict[Sequence, ServingError] = {}
        for index, sequence in enumerate(sequences):
            generation = sequence.generation
            has_rules = (
                self._decoder.constrains or sequence.matcher or generation.sampling.logit_bias or generation.min_tokens
            )
            if not has_rules and generation.top_logprobs is None:
                continue
            row = logits[index]
            if generation.top_logprobs is not None:
                raw_logits[sequence] = without_nan(row)
            sampling.add_bias(row, generation.sampling.logit_bias)
            self._decoder.constrain(sequence.tokens, row, generation.transcription)
            try:
                if sequence.matcher:
                    sequence.matcher.constrain(row)
            except ServingError as error:
                errors[sequence] = error
            if sequence.produced < generation.min_tokens:
                sampling.rule_out(row, [*self._end_tokens, *generation.stop_tokens])
        rows = [
            SamplingRow(sequence.generation.sampling, sequence.tokens, sequence.prompt_length) for sequence in sequences
        ]
        ids = sampling.sample(logits, rows)
        wait_for_ids = download(ids)

        def wait() -> list[Tokens | ServingError]:
            return [
                errors.get(sequence) or _token_event(sequence, token, raw_logits.get(sequence))
                for sequence, token in zip(sequences, wait_for_ids().tolist(), strict=True)
            ]

        return SampledTokens(wait, ids)

    def accept(self, sequence: Sequence, token: Tokens) -> bool:
        generation = sequence.generation
        is_end_token = token.ids[0] in self._end_tokens and not generation.ignore_eos
        has_ended = is_end_token or token.ids[0] in generation.stop_tokens
        if sequence.matcher and not has_ended:
            sequence.matcher.advance(token.ids)
        return has_ended


def _token_event(sequence: Sequence, token: int, raw_logits: Tensor | None) -> Tokens | ServingError:
    """Wraps a token, with its log-probabilities if the request asked for them."""
    if token == NO_TOKEN:
        return not_finite("logits")
    if raw_logits is None:
        return Tokens([token], logprobs=[])
    generation = sequence.generation
    logprobs = sampling.logprobs(raw_logits, token, generation.top_logprobs or 0, generation.reported)
    return Tokens([token], logprobs=[logprobs])
