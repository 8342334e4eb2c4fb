"""From a forward pass's outputs to what each sequence generates next."""

from collections.abc import Callable, Set
from typing import NamedTuple, Protocol

from torch import Tensor

from quartet_server.engine.decoder import Decoder
from quartet_server.engine.generation.grammar import Grammars
from quartet_server.engine.generation.sampling import SamplingRow, add_bias, logprobs, sample
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.kernels.transfer import download
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Tokens


class Choice(NamedTuple):
    result: Callable[[], list[Tokens | ServingError]]
    """For each sequence one token, or why it cannot go on. It waits for the device."""
    ids: Tensor | None = None
    """The same tokens, on the device, if they are all that the next step needs."""


class Sampler(Protocol):
    def begin(self, sequence: Sequence) -> None:
        """Gives a new sequence what it needs. Raises `ServingError` if it cannot be generated."""

    def choose(self, sequences: list[Sequence], outputs: Tensor) -> Choice:
        """It may be asked again for the same step."""

    def take(self, sequence: Sequence, chosen: Tokens) -> bool:
        """Called once the token is the sequence's last. Says whether it ends there."""


class TokenSampler:
    def __init__(self, decoder: Decoder, end_tokens: Set[int], grammars: Grammars | None = None) -> None:
        self._decoder = decoder
        self._end_tokens = end_tokens
        self._grammars = grammars

    def begin(self, sequence: Sequence) -> None:
        generation, vocabulary = sequence.generation, self._decoder.vocabulary
        if any(not 0 <= token < vocabulary for token in (*generation.sampling.logit_bias, *generation.reported)):
            message = f"`logit_bias` names a token that the model lacks. Its ids end at {vocabulary - 1}."
            raise ServingError(400, message, code="invalid_value", param="logit_bias")
        if generation.grammar is not None:
            if self._grammars is None or not self._end_tokens:
                raise ServingError(400, "The model has no end token, so its answers cannot be held to a format.")
            sequence.guide = self._grammars.guide(generation.grammar, generation.generated)

    def choose(self, sequences: list[Sequence], outputs: Tensor) -> Choice:
        logits, unspoilt, failed = outputs.float(), {}, {}
        for number, sequence in enumerate(sequences):
            generation, row = sequence.generation, logits[number]
            if generation.top_logprobs is not None:
                unspoilt[sequence] = row.clone()
            add_bias(row, generation.sampling.logit_bias)
            self._decoder.constrain(sequence.tokens, row, generation.transcription)
            try:
                if sequence.guide:
                    sequence.guide.result().constrain(sequence.tokens[sequence.prompt_length :], row)
            except ServingError as error:
                failed[sequence] = error
        tokens = sample(logits, [SamplingRow(it.generation.sampling, it.tokens, it.prompt_length) for it in sequences])
        arrived = download(tokens)

        def result() -> list[Tokens | ServingError]:
            pairs = zip(sequences, arrived().tolist(), strict=True)
            return [
                failed.get(sequence) or _scored(sequence, token, unspoilt.get(sequence)) for sequence, token in pairs
            ]

        return Choice(result, tokens)

    def take(self, sequence: Sequence, chosen: Tokens) -> bool:
        return chosen.ids[0] in self._end_tokens and not sequence.generation.ignore_eos


def _scored(sequence: Sequence, token: int, logits: Tensor | None) -> Tokens:
    top, reported = sequence.generation.top_logprobs or 0, sequence.generation.reported
    return Tokens([token], logprobs=[] if logits is None else [logprobs(logits, token, top, reported)])
