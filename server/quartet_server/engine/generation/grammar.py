"""Structured output: holding an answer to a grammar, with llguidance.

A grammar's state follows from the generated tokens alone, so any pod can go on with an answer.
"""

from collections.abc import Callable, Set
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from quartet_server.kernels.transfer import upload
from quartet_server.wire.errors import ServingError

_PARSER_LIMITS = LLParserLimits(verbose_errors=False)
_MAX_CAUSE_CHARACTERS = 300


class GrammarMatcher:
    """One answer's position in its grammar."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str, generated: list[int]) -> None:
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_PARSER_LIMITS)
        self._matcher.consume_tokens(generated)
        self._consumed = len(generated)

    def constrain(self, generated: list[int], logits: Tensor) -> None:
        """Rules out, in place, the tokens that may not follow the answer so far."""
        self._matcher.consume_tokens(generated[self._consumed :])
        self._consumed = len(generated)
        allowed_bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0][:_MAX_CAUSE_CHARACTERS]
            raise ServingError(400, f"The answer cannot be held to the schema: {cause}", code="invalid_schema")
        forbidden = np.unpackbits(~allowed_bits, count=len(logits), bitorder="little").view(np.bool_)
        logits.masked_fill_(upload(torch.from_numpy(forbidden), logits.device), -torch.inf)


class GrammarCompiler:
    """Compiles one model's grammars beside the inference thread, and calls `wake` as each is done."""

    def __init__(
        self, read_tokenizer_json: Callable[[], str], vocabulary: int, end_tokens: Set[int], wake: Callable[[], None]
    ) -> None:
        self._read_tokenizer_json = read_tokenizer_json
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammar")

    def compile(self, grammar: str, generated: list[int]) -> Future[GrammarMatcher]:
        """Starts to make a matcher for an answer that has these tokens already."""
        future = self._thread.submit(lambda: GrammarMatcher(self._tokenizer, grammar, generated))
        wake = self._wake  # so that the future, which keeps its callback, does not keep this compiler
        future.add_done_callback(lambda _: wake())
        return future

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """llguidance's view of the model's tokenizer, which is made for the first grammar."""
        try:
            tokenizer_json = self._read_tokenizer_json()
            end_tokens = sorted(self._end_tokens)
            tokenizer = LLTokenizer(tokenizer_json, eos_token=end_tokens, slices=LLTokenizer.json_slices())
            if tokenizer.vocab_size < self._vocabulary:  # the model's output is padded
                return LLTokenizer(tokenizer_json, self._vocabulary, end_tokens, LLTokenizer.json_slices())
        except ValueError as error:
            raise ServingError(400, f"The model's tokenizer cannot be held to a format: {error}") from error
        return tokenizer
