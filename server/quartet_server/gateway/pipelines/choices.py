"""The choices that share one prompt: starting each one's generation, and turning its tokens into text."""

import asyncio
import dataclasses
import hashlib
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from quartet_server.contract.settings import RequestDefaults
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.pipelines.decoding import ChoiceDecoder, Decoding
from quartet_server.gateway.pipelines.events import ChoiceEvent, ChoiceStream, Finish
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.failover import Failover, GenerationPlan, ModelReplacedError
from quartet_server.gateway.routing.media import PromptMedia
from quartet_server.gateway.sampling import derived_seed
from quartet_server.gateway.text.conversation import GenerationOptions
from quartet_server.gateway.text.defaults import sampling_of
from quartet_server.gateway.text.logprobs import PackedLogprobs, PromptLogprobs
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.wire import prompt_logprobs
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Generation, Tokens

_SENT_ID_BYTES = 8  # a prompt's token in a call's body, and in the connection's buffer
_PACKED_COPIES = 3  # of a prompt's log-probabilities: in the connection's buffer, in the frame and in the message
_FREE_ANSWER_BYTES = 16 << 10  # of what every open request is charged, this much is for its answer

_Started = tuple[GenerationPlan[PromptMedia], Tokens, AsyncGenerator[Tokens, None]]
"""What was sent for a choice, its first tokens, and the stream of the others."""


@dataclass(frozen=True)
class PreparedPrompt:
    """A prompt that is ready to be sent, and how to decode its answers."""

    plan: GenerationPlan[PromptMedia]
    decoding: Decoding


class PromptSource(Protocol):
    """A chat or a text to complete, from which a prompt can be made."""

    async def prepare(self, model: ServedModel | None) -> PreparedPrompt:
        """Makes the prompt for this version of the model or, given None, for the one that the catalog chooses."""


def text_generation(
    model: ServedModel,
    defaults: RequestDefaults,
    prompt: list[int],
    options: GenerationOptions,
    grammar: str | None = None,
) -> Generation:
    """Returns the generation for a prompt's first choice."""
    return Generation(
        model=model.name,
        fingerprint=model.card.fingerprint,
        adapter=model.adapter.fingerprint if model.adapter else "",
        prompt=prompt,
        max_tokens=max(options.token_limit(room=model.card.context - len(prompt)), 1),
        sampling=sampling_of(options, defaults, model.card),
        ignore_eos=options.ignore_eos,
        top_logprobs=options.top_logprobs,
        cache=options.use_cache,
        grammar=grammar,
        stop_tokens=list(options.stop_tokens),
        min_tokens=options.min_tokens,
        cache_salt=options.cache_salt and hashlib.sha256(options.cache_salt.encode()).hexdigest(),
        prompt_logprobs=options.top_logprobs if options.scores_prompt else None,
    )


class Choices:
    """The answers to one prompt.

    The first choice makes the prompt. The others wait for its first token, and then find the prompt's KV in the prefix
    cache. They are tied to its version of the model, and use the media that it had encoded.
    """

    _prepared: PreparedPrompt
    """This is set before any choice yields an event."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        context: RequestContext,
        model_name: str,
        options: GenerationOptions,
        source: PromptSource,
    ) -> None:
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self.prompt_logprobs: PromptLogprobs | None = None
        """If they were asked for, they are set before any choice yields an event."""
        self._dispatcher = dispatcher
        self._context = context
        self._model_name = model_name
        self._options = options
        self._source = source
        self._first_has_begun = asyncio.Event()
        self._not_begun = set(range(options.choices))
        self._shared_leases = AsyncExitStack()
        """The first choice's leases on the media, which are kept until every choice has begun or ended."""
        self._has_reserved = False
        self._prepaid_bytes = _FREE_ANSWER_BYTES

    @property
    def prompt(self) -> list[int]:
        return self._prepared.plan.generation.prompt

    def keep(self, size: int) -> None:
        """Charges the request for more of an answer that is not streamed, as far as that has not been reserved."""
        self._prepaid_bytes -= size
        if self._prepaid_bytes < 0:
            self._context.memory.charge(-self._prepaid_bytes, "Keeping answers that are not streamed")
            self._prepaid_bytes = 0

    async def stream(self, index: int) -> ChoiceStream:
        """Yields the events of each of the choice's decode steps, with a `Finish` after the last."""
        failover = Failover(self._dispatcher, self._context, self._model_name)
        try:
            plan, tokens, replies = await (self._start_other(failover, index) if index else self._start_first(failover))
            async with AsyncExitStack() as calls:
                calls.push_async_callback(replies.aclose)
                await self._stop_sharing_with(index)
                decoder = ChoiceDecoder(plan.model.tokenizer, plan.generation, self._options, self._prepared.decoding)
                while True:
                    events = self._decode(decoder, tokens)
                    if isinstance(events[-1], Finish):
                        break
                    yield events
                    closer = decoder.due_closer()
                    if closer:  # the thought has used its budget, so the answer goes on as if the model had closed it
                        await replies.aclose()
                        replies = failover.stream_from(plan, [*decoder.token_ids, *closer])
                        calls.push_async_callback(replies.aclose)
                    tokens = Tokens(closer) if closer else await anext(replies)
        finally:
            await self._stop_sharing_with(index)
        # The last events come after the call is closed, so that a slow client cannot keep a stopped answer running.
        if not tokens.finish or events[-1].stop_string:
            self._dispatcher.note_stopped(self._model_name, len(decoder.token_ids))
        yield events

    def _decode(self, decoder: ChoiceDecoder, tokens: Tokens) -> list[ChoiceEvent]:
        self.completion_tokens -= len(decoder.token_ids)
        self.reasoning_tokens -= decoder.reasoning_tokens
        events = decoder.push(tokens)
        self.completion_tokens += len(decoder.token_ids)
        self.reasoning_tokens += decoder.reasoning_tokens
        return events

    async def _start_first(self, failover: Failover) -> _Started:
        """Makes the prompt and sends it.

        The loop comes round again only if the prompt could not be made, as when an encoder is lost before it has given
        its placeholder, or if a rollout has replaced the model. Failover deals with all else.
        """
        model = None
        while True:
            try:
                self._prepared = await self._source.prepare(model)
            except ServingError as error:
                await failover.recover(error)
                model = None
                continue
            plan = self._prepared.plan
            await self._reserve(plan)
            if self._options.choices > 1:
                plan.media.keep_leases_on = self._shared_leases
            replies = failover.stream(plan)
            try:
                tokens = await anext(replies)
            except ModelReplacedError as replaced:
                model = replaced.model
                continue
            plan.media.keep_leases_on = None
            self.cached_tokens = tokens.cached
            top = plan.generation.prompt_logprobs
            if top is not None:
                self.prompt_logprobs = PromptLogprobs(plan.model.tokenizer, self.prompt, tokens.prompt_logprobs, top)
            self._first_has_begun.set()
            return plan, tokens, replies

    async def _reserve(self, plan: GenerationPlan[PromptMedia]) -> None:
        """Charges what the choices are known to need, so that a request for too much is refused before any is sent."""
        if self._has_reserved:
            return
        self._has_reserved = True
        options = self._options
        generation = plan.generation
        call_bytes = len(generation.prompt) * _SENT_ID_BYTES + 2 * len(generation.grammar or "")
        try:
            self._context.memory.charge(options.choices * call_bytes, "Sending the prompt for each answer")
            if generation.prompt_logprobs is not None:
                size = len(generation.prompt) * _PACKED_COPIES * prompt_logprobs.row_bytes(generation.prompt_logprobs)
                self._context.memory.charge(size, f"The log-probabilities of {len(generation.prompt)} prompt tokens")
            if options.top_logprobs is not None and options.max_tokens and not options.streamed:
                tokens = options.choices * generation.max_tokens
                size = tokens * PackedLogprobs.usual_bytes(options.top_logprobs)
                self._context.memory.charge(size, f"The log-probabilities of {tokens} tokens, if not streamed,")
                self._prepaid_bytes += size
        except ServingError:  # otherwise the leases pass to failover, with the plan
            await plan.media.end_leases()
            raise

    async def _start_other(self, failover: Failover, index: int) -> _Started:
        """Sends the first choice's generation again with another seed, once that choice has begun."""
        await self._first_has_begun.wait()
        first = self._prepared.plan
        sampling = replace(first.generation.sampling, seed=derived_seed(first.generation.sampling.seed, index))
        generation = replace(first.generation, sampling=sampling, prompt_logprobs=None)
        plan = dataclasses.replace(first, generation=generation, media=first.media.borrow(), chosen_for=None)
        replies = failover.stream(plan)
        return plan, await anext(replies), replies

    async def _stop_sharing_with(self, index: int) -> None:
        """Notes that a choice no longer needs the shared media, and ends the leases once none does."""
        self._not_begun.discard(index)
        if not self._not_begun:
            await self._shared_leases.aclose()
