"""From a recording to its text: encode it in the audio stage, and decode its windows side by side."""

import asyncio
from contextlib import AsyncExitStack
from typing import NamedTuple

from quartet_server.contract.roles import Role
from quartet_server.gateway.concurrency import together
from quartet_server.gateway.dispatch import Dispatcher
from quartet_server.gateway.fields import random_seed
from quartet_server.gateway.prompts import speech_prompt
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Generation, MediaRef, Sampling, Tokens

WINDOWS_AT_ONCE = 8  # enough to fill a batch, and few enough that a long recording leaves room for others


class Transcript(NamedTuple):
    text: str
    seconds: float


async def transcribe(
    dispatcher: Dispatcher,
    name: str,
    recording: bytes,
    *,
    language: str | None = None,
    hint: str = "",
    temperature: float = 0.0,
) -> Transcript:
    async def attempt() -> Transcript:
        model = await dispatcher.catalog.model(name, [Role.AUDIO])
        if model.card.speech is None:
            raise ServingError(400, f'Model "{name}" does not transcribe speech.', code="wrong_task", param="model")
        prompt = await asyncio.to_thread(speech_prompt, model, model.card.speech, language, hint)
        room = model.card.context - len(prompt)
        turns = asyncio.Semaphore(WINDOWS_AT_ONCE)
        not_begun = 0

        async def listen(window: MediaRef) -> str:
            nonlocal not_begun
            sampling = Sampling(seed=random_seed(), temperature=temperature)
            generation = Generation(name, model.card.fingerprint, prompt, room, sampling, [window])
            async with turns, dispatcher.generate(model, generation) as (tokens, replies):
                not_begun -= 1
                if not not_begun:  # every window has been pulled, so the encoder can let go of them
                    await lease.aclose()
                ids = list(tokens.ids)
                while tokens.finish is None:
                    tokens = await replies.next(Tokens)
                    ids += tokens.ids
            return model.vocabulary.decode(ids).strip()

        async with AsyncExitStack() as lease:
            encoding = await lease.enter_async_context(dispatcher.encode(model, "audio", recording))
            not_begun = len(encoding.media)
            if encoding.media:
                await encoding.done()
            texts = await together(listen(window) for window in encoding.media)
        return Transcript(" ".join(filter(None, texts)), encoding.prepared.seconds)

    return await dispatcher.persist(name, attempt)
