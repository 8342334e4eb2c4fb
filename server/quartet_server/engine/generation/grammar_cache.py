"""A model's compiled grammars, each in a sandbox of its own, and the bounds on what they take.

Some grammars make llguidance recurse, loop or allocate without end, and may do so only at a later token. So it never
runs in the rank. A call is first given a small allowance, within which almost all of them finish. One that needs more
is made again in a new sandbox, in a lane that runs one call at a time, so it holds up only others of its kind.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from quartet_server.runtime.sandbox import FORK_BYTES, Allowance, ForkServer, NoSandboxError, Sandbox, SandboxDiedError
from quartet_server.wire.errors import ServingError, overloaded

GRAMMAR_BYTES = 128 << 20
"""The most that one grammar may take, with the positions of all its answers."""
ALL_GRAMMARS_BYTES = 256 << 20
IDLE_GRAMMARS_BYTES = 32 << 20
"""What is kept of the grammars that no answer uses."""

LIGHT_CALL = Allowance(0.1, 16 << 20, GRAMMAR_BYTES)
HEAVY_MASK = Allowance(1, GRAMMAR_BYTES, GRAMMAR_BYTES)
HEAVY_COMPILE = Allowance(5, GRAMMAR_BYTES, GRAMMAR_BYTES)
LIGHT_REPLAY_TOKENS = 1024
"""Going through more tokens than this at once, as for a long answer that is resumed, counts as a heavy compile."""
SLOW_MASK_SECONDS = 0.005

_light_turns = threading.Semaphore(8)
_heavy_lanes = {
    HEAVY_MASK: ThreadPoolExecutor(1, thread_name_prefix="grammar-mask"),
    HEAVY_COMPILE: ThreadPoolExecutor(1, thread_name_prefix="grammar-compile"),
}


@dataclass(eq=False)
class GrammarPosition:
    """One answer's tokens so far, from which its state can be made again in any sandbox."""

    tokens: list[int]
    id: int = field(default_factory=count().__next__)
    sent: int = 0
    """How many of the tokens the sandbox has."""


class CompiledGrammar:
    """One grammar's sandbox, and the thread that calls it for all the answers that share the grammar."""

    def __init__(self, text: str, server: ForkServer, note_growth: Callable[[], None]) -> None:
        self.is_slow = False
        """The last mask took so long that no step should wait for the next."""
        self._text = text
        self._server = server
        self._note_growth = note_growth
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammar")
        self._sandbox = Sandbox(server)
        self._is_compiled = False
        self._compile_is_heavy = False
        self._masks_are_heavy = False
        self._in_heavy_call = False
        self._failure: ServingError | None = None
        """Why it gives no more masks."""
        self._positions: set[GrammarPosition] = set()
        self._ended: list[int] = []
        """The answers that have ended since the sandbox was last told."""

    @property
    def size(self) -> int:
        return max(self._sandbox.size, FORK_BYTES) + len(self._text)

    @property
    def is_idle(self) -> bool:
        return not self._positions

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def join(self, position: GrammarPosition) -> None:
        self._positions.add(position)

    def leave(self, position: GrammarPosition) -> None:
        """Forgets an answer. If it was the last, heavy work on its behalf is broken off."""
        self._positions.discard(position)
        self._ended.append(position.id)
        if self.is_idle:
            self._masks_are_heavy = False
            if self._in_heavy_call:
                self.close(overloaded("The grammar was given up."))

    def next_mask(self, position: GrammarPosition) -> Future[bytes | ServingError]:
        """Starts to compute which tokens may follow an answer."""
        return self._thread.submit(self._mask_or_error, position)

    def close(self, failure: ServingError) -> None:
        """Ends the sandbox. The answers that still use it get `failure`."""
        self._failure = self._failure or failure
        self._sandbox.close()

    def _mask_or_error(self, position: GrammarPosition) -> bytes | ServingError:
        size_before = self.size
        mask: bytes | ServingError | None = None
        while mask is None:
            if self._failure is not None or position not in self._positions:
                return self._failure or overloaded("The answer was given up.")
            try:
                if self._is_compiled:
                    mask = self._mask(position)
                else:
                    self._compile()
            except NoSandboxError:
                self.close(ServingError(503, "No process could be started to compile the grammar."))
            except ServingError as error:
                self.close(error.with_traceback(None))
        if self.size > size_before:
            self._note_growth()
        return mask

    def _compile(self) -> None:
        allowance = HEAVY_COMPILE if self._compile_is_heavy else LIGHT_CALL
        try:
            problem = self._call(["compile", self._text], allowance)
        except SandboxDiedError:
            self._compile_is_heavy = True
            problem = None if allowance is LIGHT_CALL else _too_costly("compiling it", allowance)
        else:
            self._is_compiled = True
        if problem:
            self.close(_invalid_schema(problem))

    def _mask(self, position: GrammarPosition) -> bytes | ServingError | None:
        """Returns None if the mask is to be tried again with a larger allowance."""
        new_tokens = position.tokens[position.sent :]
        position.sent += len(new_tokens)
        ended = [self._ended.pop() for _ in range(len(self._ended))]
        allowance = HEAVY_MASK if self._masks_are_heavy else LIGHT_CALL
        if len(new_tokens) > LIGHT_REPLAY_TOKENS:
            allowance = HEAVY_COMPILE
        started_at = time.monotonic()
        try:
            reply: bytes | str = self._call(["mask", position.id, new_tokens, ended], allowance)
        except SandboxDiedError:
            self._masks_are_heavy = True
            if allowance is LIGHT_CALL or self.has_failed:
                return None
            reply = _too_costly("finding the tokens that may come next", allowance)
        self.is_slow = time.monotonic() - started_at > SLOW_MASK_SECONDS
        return _invalid_schema(reply) if isinstance(reply, str) else reply

    def _call(self, request: list[object], allowance: Allowance) -> Any:
        """Calls the sandbox in the allowance's lane. If it dies, a new one is ready for the next call."""
        try:
            if allowance is LIGHT_CALL:
                self._sandbox.start()  # before its turn, since the first waits for the tokenizer to be read
                with _light_turns:
                    return self._sandbox.call(request, allowance)
            self._in_heavy_call = True
            if self.is_idle:  # the last answer left too early to see that
                self.close(overloaded("The grammar was given up."))
            return _heavy_lanes[allowance].submit(self._sandbox.call, request, allowance).result()
        except SandboxDiedError:
            self.is_slow = True
            self._sandbox = Sandbox(self._server)
            self._is_compiled = False
            for position in list(self._positions):
                position.sent = 0
            raise
        finally:
            self._in_heavy_call = False


class GrammarCache:
    """The grammars that a model's answers use, and those that they used last."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._lock = threading.Lock()
        self._grammars: dict[str, CompiledGrammar] = {}
        """By their texts, the least recently joined first."""

    def join(self, text: str, position: GrammarPosition) -> CompiledGrammar:
        with self._lock:
            grammar = self._grammars.pop(text, None)
            if grammar is None or grammar.has_failed:
                grammar = CompiledGrammar(text, self._server, self.trim)
            self._grammars[text] = grammar
            grammar.join(position)
        return grammar

    def trim(self) -> None:
        """Closes grammars until the rest are within the bounds."""
        with self._lock:
            self._grammars = {text: grammar for text, grammar in self._grammars.items() if not grammar.has_failed}
            idle = {text: grammar.size for text, grammar in self._grammars.items() if grammar.is_idle}
            in_use = {text: grammar.size for text, grammar in self._grammars.items() if text not in idle}
            for text in grammars_to_close(idle, in_use):
                message = f"The model's grammars take over {ALL_GRAMMARS_BYTES >> 20} MiB, and this one is the largest."
                self._grammars.pop(text).close(overloaded(message))

    def close(self) -> None:
        with self._lock:
            while self._grammars:
                self._grammars.popitem()[1].close(ServingError(503, "The model has been unloaded."))
        self._server.close()


def grammars_to_close(idle: dict[str, int], in_use: dict[str, int]) -> list[str]:
    """Chooses among grammars of these sizes: first the idle ones, in order, and then the largest of the others."""
    idle_bytes = sum(idle.values())
    used_bytes = sum(in_use.values())
    chosen = []
    for name, size in idle.items():
        if idle_bytes > min(IDLE_GRAMMARS_BYTES, ALL_GRAMMARS_BYTES - used_bytes):
            chosen.append(name)
            idle_bytes -= size
    for name, size in sorted(in_use.items(), key=lambda item: -item[1]):
        if used_bytes > ALL_GRAMMARS_BYTES:
            chosen.append(name)
            used_bytes -= size
    return chosen


def _too_costly(work: str, allowance: Allowance) -> str:
    return (
        f"The answer cannot be held to the schema: {work} takes more than the limit of {allowance.seconds:g} s of "
        f"processor time or {allowance.most_bytes >> 20} MiB, or recurses too deeply. Simplify it."
    )


def _invalid_schema(message: str) -> ServingError:
    return ServingError(400, message, code="invalid_schema")
