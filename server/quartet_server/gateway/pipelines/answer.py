"""All the choices of a chat or completion request, as one stream of events."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

from quartet_server.gateway.concurrency import side_by_side
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.metrics import GatewayMetrics
from quartet_server.gateway.pipelines.choices import Choices
from quartet_server.gateway.pipelines.events import ChoiceEvents, ChoiceStream, Usage
from quartet_server.gateway.pipelines.whole_choice import WholeChoice
from quartet_server.gateway.text.logprobs import PromptLogprobs
from quartet_server.gateway.usage import TokenCounts

CHOICE_BYTES = 128 << 10
"""What each choice after a request's first may hold: its tasks, its call, and what that buffers for a slow client."""


class Answer:
    """What a dialect gets from a pipeline. No worker is sent the request until `events` is read."""

    def __init__(
        self,
        metrics: GatewayMetrics,
        context: RequestContext,
        model_name: str,
        prompts: Sequence[Choices],
        streams: Sequence[ChoiceStream],
    ) -> None:
        """`streams` has the same number of choices for each of the prompts, one prompt's after another's."""
        self._metrics = metrics
        self._context = context
        self._model_name = model_name
        self._prompts = prompts
        self._streams = streams
        self._choices_each = len(streams) // len(prompts)
        context.memory.charge((len(streams) - 1) * CHOICE_BYTES, f"Its {len(streams)} answers")

    @property
    def prompt_ids(self) -> list[int] | None:
        """The prompt's tokens, which are known from the first event on, or None if there are several prompts."""
        return self._prompts[0].prompt if len(self._prompts) == 1 else None

    def prompt_logprobs(self, index: int) -> PromptLogprobs | None:
        """Returns those of a choice's prompt, if they were asked for. They are known from its first event on."""
        return self._prompts[index // self._choices_each].prompt_logprobs

    async def events(self) -> AsyncGenerator[ChoiceEvents | Usage, None]:
        """Yields the choices' events as they come, and then the usage. Closing it ends the work in every pod."""
        begun: set[int] = set()
        try:
            with self._context.usage.counting(partial(self._token_counts, begun)):
                async with side_by_side(self._streams) as batches:
                    async for index, events in batches:
                        if not begun:
                            self._metrics.first_token.labels(self._model_name).observe(self._context.timeline.seconds)
                        begun.add(index)
                        yield ChoiceEvents(index, events)
        finally:  # an answer that breaks off has used its tokens too
            usage = self._usage(begun)
            if begun:
                self._metrics.tokens.labels(self._model_name, "prompt").inc(usage.prompt_tokens)
                self._metrics.tokens.labels(self._model_name, "completion").inc(usage.completion_tokens)
        yield usage

    async def whole(self) -> tuple[list[WholeChoice], Usage]:
        """Runs the answer to its end, and returns its choices in order."""
        choices = [WholeChoice() for _ in self._streams]
        async with aclosing(self.events()) as updates:
            async for update in updates:
                if isinstance(update, Usage):
                    usage = update
                else:
                    size = sum(map(choices[update.index].add, update.events))
                    self._prompts[update.index // self._choices_each].keep(size)
        return choices, usage

    def _token_counts(self, begun: set[int]) -> TokenCounts | None:
        usage = self._usage(begun)
        return TokenCounts(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens) if begun else None

    def _usage(self, begun: set[int]) -> Usage:
        """Counts the tokens of the prompts of which a choice has begun."""
        prompts = [self._prompts[number] for number in {index // self._choices_each for index in begun}]
        return Usage(
            prompt_tokens=sum(len(choices.prompt) for choices in prompts),
            completion_tokens=sum(choices.completion_tokens for choices in prompts),
            cached_tokens=sum(choices.cached_tokens for choices in prompts),
            reasoning_tokens=sum(choices.reasoning_tokens for choices in prompts),
        )
