"""Decodes one window of a recording, and does so again at rising temperatures for as long as its text loops.

A window's tokens are given out only once it has passed, since a client cannot be told to forget a loop's first round.
"""

from contextlib import aclosing
from dataclasses import dataclass, field

from msgspec.structs import replace

from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.pipelines import repetition
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.failover import Failover, GenerationPlan
from quartet_server.gateway.routing.media import Clip, WindowMedia
from quartet_server.wire.messages import Generation, Logprobs, Sampling

RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_CHECK_EVERY_TOKENS = 8


@dataclass
class WindowTokens:
    """One decoding of a window."""

    temperature: float
    ids: list[int] = field(default_factory=list)
    """All that was generated: the header, the text with any timestamps, and the end token."""
    logprobs: list[Logprobs] = field(default_factory=list)
    ticks: list[int] = field(default_factory=list)
    """When each id has been spoken, if that was asked for."""
    text_positions: list[int] = field(default_factory=list)
    """Which of the ids are text."""
    loops: bool = False
    """It was broken off, at the check that found the loop."""

    @property
    def text_ids(self) -> list[int]:
        return [self.ids[position] for position in self.text_positions]


class WindowDecoder:
    """Sees one window through all of its tries. Each is a generation of its own, with its own failover."""

    def __init__(self, dispatcher: Dispatcher, context: RequestContext, clip: Clip, number: int) -> None:
        assert clip.model.card.transcription is not None
        self._dispatcher = dispatcher
        self._context = context
        self._clip = clip
        self._number = number
        self._tokenizer = clip.model.tokenizer
        self._first_timestamp = clip.model.card.transcription.first_timestamp

    async def decode(self, generation: Generation) -> WindowTokens:
        """Returns the first decoding that does not loop. If all do, it returns the first, up to its loop.

        A loop inside a later segment costs only that segment, which is left unfinished and so is transcribed again.
        """
        first = await self._try(generation, is_first=True)
        if first.loops and generation.top_logprobs is None:
            # It takes log-probabilities to judge a repetition, and the usual window is quicker without them.
            generation = replace(generation, top_logprobs=0)
            first = await self._try(generation, is_first=True)
        if not first.loops:
            return first
        kept = repetition.length_before_loop(first.text_ids, self._tokenizer.decode)
        before_loop = first.text_positions[kept] if kept < len(first.text_positions) else first.text_positions[-1] + 1
        timestamps = [position for position, token in enumerate(first.ids) if token >= self._first_timestamp]
        if generation.transcription.timestamps and len(timestamps) > 2 and timestamps[-1] < before_loop:
            return await self._cut(first, timestamps[-1] + 1, generation)
        for seed, temperature in enumerate(RETRY_TEMPERATURES):  # fixed seeds give the same recording the same text
            if temperature > first.temperature:
                retry = await self._try(replace(generation, sampling=Sampling(seed, temperature)), is_first=False)
                if not retry.loops:
                    return retry
        return await self._cut(first, before_loop, generation)

    async def _try(self, generation: Generation, is_first: bool) -> WindowTokens:
        """Checks fall at fixed lengths, so that the result does not depend on how the tokens are grouped in replies."""
        window = WindowTokens(generation.sampling.temperature)
        async with aclosing(self._failover().stream(self._plan(generation))) as replies:
            async for tokens in replies:
                window.logprobs += tokens.logprobs
                window.ticks = tokens.ticks
                for token in tokens.ids:
                    window.ids.append(token)
                    if token >= self._first_timestamp or not self._tokenizer.has_text(token):
                        continue
                    window.text_positions.append(len(window.ids) - 1)
                    if len(window.text_positions) % _CHECK_EVERY_TOKENS == 0 and self._loops(window, is_first):
                        window.loops = True
                        return window
                if tokens.finish:
                    window.loops = self._loops(window, is_first, has_run_out=tokens.finish == "length")
        return window

    def _loops(self, window: WindowTokens, is_first: bool, has_run_out: bool = False) -> bool:
        """A first try gets the benefit of the doubt. A later one gets none, since the window is known to loop."""
        text_ids = window.text_ids
        repeated = repetition.repeated_tokens(text_ids, self._tokenizer.decode)
        if not is_first and repetition.stammers(text_ids):
            return True
        if has_run_out or not (repeated and is_first and window.logprobs):
            return bool(repeated)
        start, end = self._clip.spans[self._number]
        logprobs = [window.logprobs[position].chosen for position in window.text_positions]
        return not repetition.may_be_spoken(text_ids, logprobs, repeated, self._tokenizer.decode(text_ids), end - start)

    async def _cut(self, window: WindowTokens, length: int, generation: Generation) -> WindowTokens:
        length = min(length, generation.max_tokens - 1)
        positions = [position for position in window.text_positions if position < length]
        cut = WindowTokens(window.temperature, window.ids[:length], window.logprobs[:length], text_positions=positions)
        if generation.transcription.aligned_ticks:  # they come with a generation's end, so it is given one
            plan = self._plan(replace(generation, max_tokens=length + 1))
            async with aclosing(self._failover().stream_from(plan, list(cut.ids))) as replies:
                async for tokens in replies:
                    cut.ticks = tokens.ticks
        return cut

    def _failover(self) -> Failover:
        return Failover(self._dispatcher, self._context, self._clip.model.name)

    def _plan(self, generation: Generation) -> GenerationPlan[WindowMedia]:
        return GenerationPlan(self._clip.model, generation, WindowMedia(self._clip, self._number))
