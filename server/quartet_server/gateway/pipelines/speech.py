"""From text to sound: through a talker and its codec, or by a voice that reads a sentence in one pass."""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from quartet_server.contract.roles import Role
from quartet_server.gateway.http.validation import derived_seed
from quartet_server.gateway.pipelines.sentences import MOST_CHARACTERS, pieces_of
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.failover import persist, relay
from quartet_server.gateway.text.prompts import ServedModel, require_task
from quartet_server.gateway.timeline import timed
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Generation, Read, Sampling, SpeechCard, SpeechOptions, Tokens

if TYPE_CHECKING:
    from quartet_server.media.sound_files import SoundWriter

MOST_TOKENS = 50  # talkers were trained on no more, and skip words beyond that
OPENAI_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905

_log = logging.getLogger(__name__)


@dataclass
class Recital:
    """What one response's speech has come to."""

    text_tokens: int = 0
    frames: int = 0
    capped: bool = False


@dataclass(frozen=True)
class Speaker:
    dispatcher: Dispatcher
    model: ServedModel
    card: SpeechCard
    voice: str

    @classmethod
    async def of(cls, dispatcher: Dispatcher, name: str, voice: str | None) -> Self:
        """OpenAI's names stand for the default voice, since its clients must name one."""
        model = await dispatcher.catalog.model(name, [Role.AUDIO])
        require_task(model, "speak")
        card = model.card.speech
        assert card is not None
        if voice not in (None, *card.voices, *OPENAI_VOICES):
            message = f'Model "{name}" has no such voice. It has: {", ".join(list(card.voices)[:50])}.'
            raise ServingError(400, message, code="invalid_value", param="voice")
        return cls(dispatcher, model, card, voice if voice in card.voices else next(iter(card.voices)))

    def pieces(self, sentences: list[str]) -> list[str]:
        """A talker is given short sentences together, as in its training."""

        def fits(text: str) -> bool:
            short = len(text) <= MOST_CHARACTERS
            return short and not (self.card.talker and len(self.model.vocabulary.encode(text)) > MOST_TOKENS)

        return pieces_of(sentences, fits, join=self.card.talker is not None)

    async def say(
        self, pieces: AsyncIterable[str], form: str, seed: int, recital: Recital, speed: float = 1, whole: bool = False
    ) -> AsyncGenerator[bytes, None]:
        """One file of this format, in parts, of which some may be empty."""
        writer = await asyncio.to_thread(_writer, form, self.card.rate, speed if self.card.talker else 1, whole)
        number = 0
        async for text in pieces:
            sounds = (
                self._talk(text, derived_seed(seed, number), recital) if self.card.talker else self._read(text, speed)
            )
            number += 1
            with timed("speech", self.model.name):
                async with aclosing(sounds):
                    async for sound in sounds:
                        yield await asyncio.to_thread(writer.write, sound)
        yield await asyncio.to_thread(writer.finish)

    async def _read(self, text: str, speed: float) -> AsyncGenerator[bytes, None]:
        async def attempt() -> Tokens:
            model = await self._current()
            return await self.dispatcher.read(model, Read(model.name, model.card.fingerprint, text, self.voice, speed))

        yield (await persist(self.dispatcher, self.model.name, attempt)).sound

    async def _talk(self, text: str, seed: int, recital: Recital) -> AsyncGenerator[bytes, None]:
        name, words = self.model.name, 0

        async def draft(begun: ServedModel | None, leases: AsyncExitStack) -> tuple[ServedModel, Generation]:
            nonlocal words
            model = begun or await self._current()
            leases.enter_context(self.dispatcher.warming(model))
            generation, words = talker_generation(model, self.voice, text, seed)
            return model, generation

        async with aclosing(relay(self.dispatcher, name, draft)) as replies:
            async for tokens in replies:
                recital.frames += len(tokens.ids)
                yield tokens.sound
        recital.text_tokens += words
        if tokens.finish == "length":
            recital.capped = True
            self.dispatcher.metrics.capped.labels(name).inc()
            _log.warning('Model "%s" was cut off at the length that a text of %d tokens allows.', name, words)

    async def _current(self) -> ServedModel:
        """Between two pieces, a rollout may have replaced it."""
        model = await self.dispatcher.catalog.model(self.model.name, [Role.AUDIO])
        if (card := model.card.speech) is None or card.rate != self.card.rate or self.voice not in card.voices:
            raise ServingError(503, f'Model "{model.name}" was replaced by one that speaks otherwise.')
        return model


def talker_generation(model: ServedModel, voice_name: str, text: str, seed: int) -> tuple[Generation, int]:
    """With the number of its text's tokens. It is capped as in transformers: a second for three, and two more."""
    card = model.card.speech
    assert card and card.talker and model.template
    talker, voice, vocabulary = card.talker, card.voices[voice_name], model.vocabulary
    content = [*([] if voice.computed else [{"type": "audio"}]), {"type": "text", "text": vocabulary.quote(text)}]
    written = vocabulary.encode(model.template.render([{"role": "user", "content": content}]))
    prompt = [talker.voice_token] * voice.rows if voice.computed else []
    for token in written:
        prompt += [token] * (voice.rows if token == talker.voice_token else 1)
    words = [token for token in written if token not in talker.placeholders]
    tail = talker.short_tail if len(vocabulary.decode(words).split()) <= talker.short_words else talker.tail
    frames = math.ceil((len(words) / 3 + 2) * talker.frame_rate)
    speaking = SpeechOptions(voice_name, tail)
    return Generation(model.name, model.card.fingerprint, prompt, frames, Sampling(seed), speech=speaking), len(words)


def _writer(form: str, rate: int, speed: float, whole: bool) -> "SoundWriter":
    # FFmpeg and numpy are memory that most gateways never need.
    from quartet_server.media.sound_files import SoundWriter

    return SoundWriter(form, rate, speed, whole)
