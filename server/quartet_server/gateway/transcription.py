"""From a recording to its text: encode it in the audio stage, and decode its windows side by side."""

import asyncio
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import NamedTuple

from quartet_server.contract.roles import Role
from quartet_server.gateway.concurrency import together
from quartet_server.gateway.dispatch import Dispatcher, Encoding
from quartet_server.gateway.fields import random_seed
from quartet_server.gateway.prompts import Model, require_task, speech_prompt
from quartet_server.gateway.relay import persist, relay
from quartet_server.wire.messages import Encode, Generation, Sampling

WINDOWS_AT_ONCE = 8  # enough to fill a batch, and few enough that a long recording leaves room for others


class Transcript(NamedTuple):
    text: str
    seconds: float


class _Recording:
    """Its windows share one encoding, and one new one if that may be lost."""

    def __init__(self, dispatcher: Dispatcher, model: Model, request: Encode, leases: AsyncExitStack) -> None:
        self.model = model
        self._encode = partial(dispatcher.encode, model, request)
        self._leases = leases
        self._current: Encoding | None = None
        self._lock = asyncio.Lock()

    async def encoding(self, doubted: Encoding | None = None) -> Encoding:
        async with self._lock:
            if self._current is None or self._current is doubted:
                encoding = await self._leases.enter_async_context(self._encode())
                await encoding.done()
                self._current = encoding
            return self._current


async def transcribe(
    dispatcher: Dispatcher,
    name: str,
    data: bytes,
    *,
    language: str | None = None,
    hint: str = "",
    temperature: float = 0.0,
    cache: bool = True,
) -> Transcript:
    async def hear() -> tuple[_Recording, Encoding, list[int]]:
        model = await dispatcher.catalog.model(name, [Role.AUDIO])
        require_task(model, "transcribe")
        assert model.card.speech is not None
        leases.enter_context(dispatcher.warming(model))
        prompt = await asyncio.to_thread(speech_prompt, model, model.card.speech, language, hint)
        recording = _Recording(
            dispatcher, model, Encode(name, model.card.fingerprint, "audio", data, cache=cache), leases
        )
        return recording, await recording.encoding(), prompt

    async def write(window: int) -> str:
        model, sampling = recording.model, Sampling(seed=random_seed(), temperature=temperature)
        used = None

        async def draft(_: Model | None, __: AsyncExitStack) -> tuple[Model, Generation]:
            nonlocal used
            used = await recording.encoding(doubted=used)
            room = model.card.context - len(prompt)
            return model, Generation(name, model.card.fingerprint, prompt, room, sampling, [used.media[window]])

        async with turns, aclosing(relay(dispatcher, name, draft)) as replies:
            return model.vocabulary.decode([token async for tokens in replies for token in tokens.ids]).strip()

    turns = asyncio.Semaphore(WINDOWS_AT_ONCE)
    async with AsyncExitStack() as leases:
        recording, encoding, prompt = await persist(dispatcher, name, hear)
        texts = await together(map(write, range(len(encoding.media))))
    return Transcript(" ".join(filter(None, texts)), encoding.prepared.seconds)
