"""Holding an answer to a grammar, with llguidance. Its state follows from the tokens, so any pod can go on."""

from collections.abc import Callable, Set
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from quartet_server.kernels.transfer import upload
from quartet_server.wire.errors import ServingError

_LIMITS = LLParserLimits(verbose_errors=False)


class Guide:
    def __init__(self, tokenizer: LLTokenizer, grammar: str, generated: list[int]) -> None:
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        self._matcher.consume_tokens(generated)
        self._consumed = len(generated)

    def constrain(self, generated: list[int], logits: Tensor) -> None:
        """Rules out, in place, the tokens that may not follow these."""
        self._matcher.consume_tokens(generated[self._consumed :])
        self._consumed = len(generated)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0][:300]
            raise ServingError(400, f"The answer cannot be held to the schema: {cause}", code="invalid_schema")
        barred = np.unpackbits(~bits, count=len(logits), bitorder="little").view(np.bool_)
        logits.masked_fill_(upload(torch.from_numpy(barred), logits.device), -torch.inf)


class Grammars:
    """Compiles them beside the inference thread, which `wake` then calls back."""

    def __init__(
        self, definition: Callable[[], str], vocabulary: int, end_tokens: Set[int], wake: Callable[[], None]
    ) -> None:
        self._definition = definition
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        self._wake = wake
        self._compiler = ThreadPoolExecutor(1, thread_name_prefix="grammar")

    def guide(self, grammar: str, generated: list[int]) -> Future[Guide]:
        future, wake = self._compiler.submit(lambda: Guide(self._tokenizer, grammar, generated)), self._wake
        future.add_done_callback(lambda _: wake())
        return future

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        try:
            definition, ends = self._definition(), sorted(self._end_tokens)
            tokenizer = LLTokenizer(definition, eos_token=ends, slices=LLTokenizer.json_slices())
            if tokenizer.vocab_size < self._vocabulary:  # the model's output is padded
                return LLTokenizer(definition, self._vocabulary, ends, LLTokenizer.json_slices())
        except ValueError as error:
            raise ServingError(400, f"The model's tokenizer cannot be held to a format: {error}") from error
        return tokenizer
