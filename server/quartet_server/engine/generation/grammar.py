"""Structured output: holding an answer to a grammar, with llguidance.

A grammar's state follows from the generated tokens alone, so any pod can go on with an answer. Grammars are compiled,
and their masks computed, in other processes (`grammar_cache`). An answer whose mask is late sits the step out.
"""

import threading
import time
import weakref
from collections.abc import Callable, Set
from concurrent import futures
from concurrent.futures import Future

import numpy as np
import torch
from torch import Tensor

from quartet_server.engine.generation.grammar_cache import CompiledGrammar, GrammarCache, GrammarPosition
from quartet_server.kernels.transfer import upload
from quartet_server.runtime.sandbox import ForkServer
from quartet_server.wire.errors import ServingError

PATIENCE_SECONDS = 0.02
"""How long after a step the next may wait for the masks of quick grammars, all of them together."""


class GrammarMatcher:
    """One answer's position in its grammar. Only the inference thread uses it, and it costs nothing until then."""

    def __init__(self, cache: GrammarCache, text: str, generated: list[int], wake: Callable[[], None]) -> None:
        self._cache = cache
        self._text = text
        self._position = GrammarPosition(list(generated))
        self._wake = wake
        self._grammar: CompiledGrammar | None = None
        self._mask: Future[bytes | ServingError] | None = None
        self._wait_until = 0.0
        self._will_wake = False

    def is_ready(self) -> bool:
        """Tells whether the next token's mask has come. If it has not, `wake` is called when it does."""
        mask = self._next_mask()
        if not mask.done() and self._grammar is not None and not self._grammar.is_slow:
            futures.wait([mask], max(self._wait_until - time.monotonic(), 0))
        if mask.done():
            return True
        if not self._will_wake:
            self._will_wake = True
            wake = self._wake  # so that the future, which keeps its callback, does not keep this matcher
            mask.add_done_callback(lambda _: wake())
        return False

    def constrain(self, logits: Tensor) -> None:
        """Rules out, in place, the tokens that may not follow the answer so far. It waits for the mask."""
        mask = self._next_mask().result()
        if isinstance(mask, ServingError):  # a copy, since a traceback would tie the step's tensors to the grammar
            raise ServingError(mask.status, mask.message, code=mask.code)
        allowed_bits = np.frombuffer(mask, np.uint8)
        forbidden = np.unpackbits(~allowed_bits, count=len(logits), bitorder="little").view(np.bool_)
        logits.masked_fill_(upload(torch.from_numpy(forbidden), logits.device), -torch.inf)

    def advance(self, tokens: list[int]) -> None:
        """Adds tokens to the answer, and starts on the mask that follows them."""
        if self._mask is not None:
            self._wait_until = time.monotonic() + PATIENCE_SECONDS
        self._position.tokens += tokens
        self._mask = None
        self._will_wake = False
        self._next_mask()

    def close(self) -> None:
        """Ends the work for this answer. Its grammar stays compiled for others, if there is room."""
        if self._grammar is not None:
            self._grammar.leave(self._position)
            if self._grammar.is_idle:
                self._cache.trim()
            self._grammar = None

    def _next_mask(self) -> Future[bytes | ServingError]:
        if self._mask is None:
            self._grammar = self._grammar or self._cache.join(self._text, self._position)
            self._mask = self._grammar.next_mask(self._position)
        return self._mask


class GrammarCompiler:
    """Makes the matchers for one model's answers. Its processes start with the first grammar, and end with it."""

    def __init__(
        self, read_tokenizer_json: Callable[[], str], vocabulary: int, end_tokens: Set[int], wake: Callable[[], None]
    ) -> None:
        def read_setup() -> object:
            try:
                return read_tokenizer_json(), vocabulary, sorted(end_tokens)
            except ValueError as error:
                raise ServingError(400, f"The model's tokenizer cannot be held to a format: {error}") from error

        self._wake = wake
        self._cache = GrammarCache(ForkServer("quartet_server.engine.generation.grammar_sandbox", read_setup))
        # On a thread, since closing waits if the tokenizer is still being read.
        weakref.finalize(self, threading.Thread(target=self._cache.close).start).atexit = False

    def matcher(self, grammar: str, generated: list[int]) -> GrammarMatcher:
        """Returns a matcher for an answer that has these tokens already."""
        return GrammarMatcher(self._cache, grammar, generated, self._wake)
