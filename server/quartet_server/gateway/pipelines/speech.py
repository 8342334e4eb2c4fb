"""From text to sound: through a talker and its codec, or by a voice that reads a sentence in one pass."""

import logging
import math
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from quartet_server.gateway import pools
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.pipelines.sentences import MAX_UTTERANCE_CHARACTERS, utterances_of
from quartet_server.gateway.routing.catalog import Catalog
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.failover import Failover, GenerationPlan, ModelReplacedError, with_retries
from quartet_server.gateway.routing.media import PromptMedia
from quartet_server.gateway.routing.stages import request_stages
from quartet_server.gateway.sampling import derived_seed
from quartet_server.gateway.text.conversation import VoiceChoice
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Generation, Read, Sampling, SpeechCard, SpeechOptions, Tokens

if TYPE_CHECKING:
    from quartet_server.media.sound_files import SoundWriter

MAX_UTTERANCE_TOKENS = 50  # talkers were trained on no more, and skip words beyond that
# As in transformers, a talker's speech is capped at a second for every three tokens of its text, and two seconds more.
_TOKENS_PER_SECOND = 3
_SPARE_SECONDS = 2
_STAGES = request_stages("speak")

_log = logging.getLogger(__name__)


@dataclass
class SpeechUsage:
    """What a talker has read and generated for one response so far."""

    text_tokens: int = 0
    frames: int = 0
    capped: bool = False
    """An utterance was cut off at the length that its text allows."""


async def speech_model(catalog: Catalog, name: str) -> ServedModel:
    """Waits for a model, which must be one that speaks."""
    model = await catalog.model(name, _STAGES)
    model.require_task("speak")
    return model


@dataclass(frozen=True)
class Speaker:
    """One voice of a speech model, as one request uses it."""

    dispatcher: Dispatcher
    context: RequestContext
    model: ServedModel
    card: SpeechCard
    voice: str

    @classmethod
    async def of(cls, dispatcher: Dispatcher, context: RequestContext, model_name: str, voice: VoiceChoice) -> Self:
        model = await speech_model(dispatcher.catalog, model_name)
        card = model.card.speech
        assert card is not None
        if voice.name is not None and voice.name in card.voices:
            return cls(dispatcher, context, model, card, voice.name)
        if not voice.or_default:
            message = f'Model "{model_name}" has no such voice. It has: {", ".join(list(card.voices)[:50])}.'
            raise ServingError(400, message, code="invalid_value", param="voice")
        return cls(dispatcher, context, model, card, next(iter(card.voices)))

    def utterances(self, sentences: list[str]) -> list[str]:
        """Returns the texts to speak one at a time. A talker is given short sentences together, as in its training."""

        def fits(text: str) -> bool:
            if len(text) > MAX_UTTERANCE_CHARACTERS:
                return False
            return self.card.talker is None or len(self.model.tokenizer.encode(text)) <= MAX_UTTERANCE_TOKENS

        return utterances_of(sentences, fits, join=self.card.talker is not None)

    async def say(
        self,
        utterances: AsyncIterable[str],
        file_format: str,
        seed: int,
        usage: SpeechUsage,
        speed: float = 1,
        whole_file: bool = False,
    ) -> AsyncGenerator[bytes, None]:
        """Yields one sound file in parts, of which some may be empty."""
        # A voice that reads in one pass sets its own speed. A talker cannot, so its sound is stretched afterwards.
        stretch = speed if self.card.talker else 1
        writer = await pools.audio.run(0, _sound_writer, file_format, self.card.rate, stretch, whole_file)
        number = 0
        kept_bytes = 0
        async for text in utterances:
            if self.card.talker:
                samples = self._talk(text, derived_seed(seed, number), usage)
            else:
                samples = self._read(text, speed, resumed=number > 0)
            number += 1
            with self.context.timeline.timed("speech", self.model.name):
                async with aclosing(samples):
                    async for sound in samples:
                        if whole_file:  # the writer keeps it all
                            self.context.memory.charge(len(sound), "Keeping speech that is not streamed")
                            kept_bytes += len(sound)
                        yield await pools.audio.run(len(sound), writer.write, sound)
        yield await pools.audio.run(kept_bytes, writer.finish)

    async def _read(self, text: str, speed: float, resumed: bool) -> AsyncGenerator[bytes, None]:
        """Yields an utterance's samples all at once, from a voice that needs no talker."""

        async def attempt() -> Tokens:
            model = await self._current_model()
            request = Read(model.name, model.card.fingerprint, text, self.voice, speed, resumed)
            return await self.dispatcher.read(model, request)

        reply = await with_retries(self.dispatcher, self.model.name, attempt)
        yield reply.sound

    async def _talk(self, text: str, seed: int, usage: SpeechUsage) -> AsyncGenerator[bytes, None]:
        """Yields an utterance's samples as the talker generates its frames."""
        name = self.model.name
        failover = Failover(self.dispatcher, self.context, name)
        model = await self._current_model()
        while True:
            generation, text_tokens = talker_generation(model, self.voice, text, seed)
            no_media = PromptMedia(self.dispatcher, self.context, model, warm_decoder=True)
            plan = GenerationPlan(model, generation, no_media, chosen_for=_STAGES)
            try:
                async with aclosing(failover.stream(plan)) as replies:
                    async for tokens in replies:
                        usage.text_tokens += text_tokens
                        text_tokens = 0
                        usage.frames += len(tokens.ids)
                        yield tokens.sound
                break
            except ModelReplacedError as replaced:
                model = replaced.model
                self._check_same_voice(model)
        if tokens.finish == "length":
            usage.capped = True
            self.dispatcher.metrics.capped.labels(name).inc()
            _log.warning('Model "%s" was cut off at the length that a text of %d tokens allows.', name, text_tokens)

    async def _current_model(self) -> ServedModel:
        """Returns the version to use now, since a rollout may replace the model between two utterances."""
        model = await self.dispatcher.catalog.model(self.model.name, _STAGES)
        self._check_same_voice(model)
        return model

    def _check_same_voice(self, model: ServedModel) -> None:
        card = model.card.speech
        if card is None or card.rate != self.card.rate or self.voice not in card.voices:
            raise ServingError(503, f'Model "{model.name}" was replaced by one that speaks otherwise.')


def talker_generation(model: ServedModel, voice_name: str, text: str, seed: int) -> tuple[Generation, int]:
    """Returns the generation that speaks a text, and the number of the text's tokens."""
    card = model.card.speech
    assert card and card.talker and model.template
    talker = card.talker
    voice = card.voices[voice_name]
    tokenizer = model.tokenizer

    # The voice takes one token for each of its rows: where the template puts it or, if it is stored as KV, first.
    content = [{"type": "text", "text": tokenizer.quote(text)}]
    if not voice.computed:
        content.insert(0, {"type": "audio"})
    rendered = tokenizer.encode(model.template.render([{"role": "user", "content": content}]))
    prompt = [talker.voice_token] * voice.rows if voice.computed else []
    for token in rendered:
        prompt += [token] * (voice.rows if token == talker.voice_token else 1)

    text_ids = [token for token in rendered if token not in talker.placeholders]
    is_short = len(tokenizer.decode(text_ids).split()) <= talker.short_words
    options = SpeechOptions(voice_name, talker.short_tail if is_short else talker.tail)
    max_frames = math.ceil((len(text_ids) / _TOKENS_PER_SECOND + _SPARE_SECONDS) * talker.frame_rate)
    generation = Generation(model.name, model.card.fingerprint, prompt, max_frames, Sampling(seed), speech=options)
    return generation, len(text_ids)


def _sound_writer(file_format: str, rate: int, speed: float, whole_file: bool) -> "SoundWriter":
    # FFmpeg and numpy are memory that most gateways never need.
    from quartet_server.media.sound_files import SoundWriter

    return SoundWriter(file_format, rate, speed, whole_file)
