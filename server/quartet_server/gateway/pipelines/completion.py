"""From texts to their continuations, with no chat template."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from quartet_server.contract.roles import Role
from quartet_server.gateway import pools
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.pipelines.answer import Answer
from quartet_server.gateway.pipelines.choices import Choices, PreparedPrompt, text_generation
from quartet_server.gateway.pipelines.decoding import Decoding
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.failover import GenerationPlan
from quartet_server.gateway.routing.media import PromptMedia
from quartet_server.gateway.text.conversation import GenerationOptions
from quartet_server.gateway.text.prompts import fitted, make_prompt, raw_prompt
from quartet_server.gateway.text.served_model import ServedModel


@dataclass(frozen=True)
class Completion:
    """The prompts that a caller wants continued, each a text or token ids."""

    model: str
    prompts: Sequence[str | list[int]]
    options: GenerationOptions
    allow_special_tokens: bool
    """A text may spell control tokens."""
    field_name: str
    """What the caller's API calls the prompts, for errors."""

    async def tokenize(self, context: RequestContext, model: ServedModel, number: int) -> list[int]:
        prompt = self.prompts[number]
        if not isinstance(prompt, str):
            return prompt
        tokenize = partial(raw_prompt, model, prompt, self.allow_special_tokens)
        must_fit = self.options.prompt_tokens is None
        return await make_prompt(context.memory, model, [prompt], self.field_name, tokenize, must_fit)

    def fitted(self, model: ServedModel, ids: list[int]) -> list[int]:
        return fitted(model, ids, self.options, self.field_name)


async def answer_completion(
    dispatcher: Dispatcher, context: RequestContext, completion: Completion
) -> tuple[Answer, list[str]]:
    """Sets up the answer, and returns it with each prompt as a text."""
    dispatcher.wake(Role.PREFILL)  # no request is held for it, since decode can stand in
    model = await dispatcher.catalog.model(completion.model, [])
    model.require_task("chat")

    # All are tokenised first, so that a bad one is refused before any other's answer has begun to stream.
    sources = []
    texts = []
    for number, prompt in enumerate(completion.prompts):
        all_ids = await completion.tokenize(context, model, number)
        ids = completion.fitted(model, all_ids)
        sources.append(_RawPrompt(dispatcher, context, completion, number, model, ids))
        if isinstance(prompt, str) and len(ids) == len(all_ids):
            texts.append(prompt)
        else:
            texts.append(await pools.prompts.run(len(ids), model.tokenizer.decode, ids))
    prompts = [Choices(dispatcher, context, completion.model, completion.options, source) for source in sources]
    streams = [choices.stream(index) for choices in prompts for index in range(completion.options.choices)]
    return Answer(dispatcher.metrics, context, completion.model, prompts, streams), texts


@dataclass(frozen=True)
class _RawPrompt:
    """One of a completion's prompts, with the ids that one version of the model has given it."""

    dispatcher: Dispatcher
    context: RequestContext
    completion: Completion
    number: int
    tokenized_by: ServedModel
    ids: list[int]

    async def prepare(self, model: ServedModel | None) -> PreparedPrompt:
        model = model or await self.dispatcher.catalog.model(self.completion.model, [])
        ids = self.ids
        if model is not self.tokenized_by:
            ids = self.completion.fitted(model, await self.completion.tokenize(self.context, model, self.number))
        defaults = self.dispatcher.catalog.settings(model.name).defaults
        generation = text_generation(model, defaults, ids, self.completion.options)
        no_media = PromptMedia(self.dispatcher, self.context, model)
        return PreparedPrompt(GenerationPlan(model, generation, no_media, chosen_for=[]), Decoding(continued=True))
