"""From a recording to its text: encode it a stretch at a time, and decode each stretch's windows side by side."""

import asyncio
import math
import zlib
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from functools import partial

from quartet_server.contract.roles import Role
from quartet_server.gateway.concurrency import in_order
from quartet_server.gateway.http.validation import random_seed
from quartet_server.gateway.pipelines.subtitles import Segment, cuts
from quartet_server.gateway.routing.dispatch import Dispatcher, Encoding
from quartet_server.gateway.routing.failover import persist, relay
from quartet_server.gateway.text.detokenizer import AnswerText
from quartet_server.gateway.text.prompts import ServedModel, require_task, speech_prompt
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode, Generation, Logprobs, Sampling, TranscriptionCard, TranscriptionOptions

WINDOWS_AT_ONCE = 8  # enough to fill a batch, and few enough that a long recording leaves room for others
# A stretch is as long as all before it, within these. The first is short so that text starts soon. The others are
# long because the file is read from its beginning for each, and no longer because their embeddings are held at once.
FIRST_STRETCH, LONGEST_STRETCH = 120.0, 900.0
LEAST_SECONDS = 0.3  # of a window's remainder. Less holds no word.

Heard = AsyncGenerator[str | Segment, None]


@dataclass(frozen=True)
class Options:
    limit: int
    """In seconds."""
    language: str | None = None
    hint: str = ""
    temperature: float = 0.0
    translate: bool = False
    timed: bool = False
    cache: bool = True


class _Clip:
    """Its windows share one encoding, and one new one if that may be lost."""

    def __init__(self, dispatcher: Dispatcher, model: ServedModel, request: Encode, leases: AsyncExitStack) -> None:
        self.model = model
        self._encode = partial(dispatcher.encode, model, request)
        self._leases = leases
        self._lock = asyncio.Lock()
        self._current: Encoding | None = None

    async def encoding(self, doubted: Encoding | None = None) -> Encoding:
        async with self._lock:
            if self._current is None or self._current is doubted:
                encoding = await self._leases.enter_async_context(self._encode())
                await encoding.done()
                self._current = encoding
            return self._current


class Transcription:
    def __init__(self, dispatcher: Dispatcher, name: str, data: bytes, options: Options) -> None:
        self.seconds = 0.0
        self._dispatcher, self._name, self._data, self._options = dispatcher, name, data, options
        self._languages: dict[float, str] = {}

    @property
    def language(self) -> str:
        """The name of the one in its first window."""
        return self._languages[min(self._languages)] if self._languages else "english"

    async def text(self) -> str:
        async with aclosing(self.pieces()) as pieces:
            return "".join([piece async for piece in pieces if isinstance(piece, str)])

    async def pieces(self) -> Heard:
        """Segments if it is timed, and otherwise bits of text that join to the whole."""
        start: float | None = 0.0
        gap: str | None = None  # white space is held back until more text follows it
        while start is not None:
            async with AsyncExitStack() as leases:
                clip, encoding = await self._hear(
                    start, start + min(max(start, FIRST_STRETCH), LONGEST_STRETCH), leases
                )
                self.seconds, start = self.seconds or encoding.prepared.seconds, encoding.prepared.rest
                windows, last = [self._window(clip, number) for number in range(len(encoding.media))], None
                async with in_order(windows, WINDOWS_AT_ONCE) as pieces:
                    async for number, piece in pieces:
                        if isinstance(piece, Segment):
                            yield piece
                        elif words := (piece.strip() if number != last else piece.rstrip()):
                            yield words if gap is None else (gap if number == last else " ") + words
                            gap, last = piece[len(piece.rstrip()) :], number
                        elif gap is not None:
                            gap += piece

    async def _hear(self, start: float, end: float, leases: AsyncExitStack) -> tuple[_Clip, Encoding]:
        dispatcher, options = self._dispatcher, self._options

        async def attempt() -> tuple[_Clip, Encoding]:
            model = await dispatcher.catalog.model(self._name, [Role.AUDIO, Role.DECODE])
            require_task(model, "transcribe")
            await asyncio.to_thread(self._prompt, model)  # a wrong option is refused before any work
            leases.enter_context(dispatcher.warming(model))
            request = Encode(
                model.name,
                model.card.fingerprint,
                "audio",
                self._data,
                cache=options.cache,
                seconds_limit=options.limit,
                clip=(start, end),
            )
            return (clip := _Clip(dispatcher, model, request, leases)), await clip.encoding()

        return await persist(dispatcher, self._name, attempt)

    def _prompt(self, model: ServedModel) -> tuple[TranscriptionCard, list[int], TranscriptionOptions]:
        options, speech = self._options, model.card.transcription
        assert speech is not None
        if options.translate and not speech.languages:
            raise ServingError(400, f'Model "{model.name}" knows only English, and cannot translate.', param="model")
        prompt, language = speech_prompt(model, speech, options.language, options.hint)
        return speech, prompt, TranscriptionOptions(language, options.translate, options.timed)

    async def _window(self, clip: _Clip, number: int) -> Heard:
        model, timed, used = clip.model, self._options.timed, None
        speech, prompt, listening = await asyncio.to_thread(self._prompt, model)
        sampling = Sampling(seed=random_seed(), temperature=self._options.temperature)

        async def draft(_: ServedModel | None, __: AsyncExitStack) -> tuple[ServedModel, Generation]:
            nonlocal used
            used = await clip.encoding(doubted=used)
            return model, Generation(
                model.name,
                model.card.fingerprint,
                prompt,
                model.card.context - len(prompt),
                sampling,
                [used.media[number]],
                top_logprobs=0 if timed else None,
                reported=[speech.no_speech_token] if timed and speech.no_speech_token else [],
                transcription=listening,
            )

        text, ids, scores = AnswerText(model.vocabulary, []), list[int](), list[Logprobs]()
        async with aclosing(relay(self._dispatcher, model.name, draft)) as replies:
            async for tokens in replies:
                ids += tokens.ids
                scores += tokens.logprobs
                if not timed:
                    yield "".join(map(text.push, tokens.ids)) + (text.rest() if tokens.finish else "")
        if not timed:
            return
        assert used is not None
        start, end = used.prepared.spans[number]
        self._languages[start] = speech.language_names.get(ids[0], "english")
        segments, again = self._segments(model, speech, ids, scores, start, end)
        for segment in segments:
            yield segment
        if again is not None and end - again > LEAST_SECONDS:
            async with AsyncExitStack() as leases:
                rest, encoding = await self._hear(again, end, leases)
                if encoding.media:
                    async with aclosing(self._window(rest, 0)) as pieces:
                        async for piece in pieces:
                            yield piece

    def _segments(
        self,
        model: ServedModel,
        speech: TranscriptionCard,
        ids: list[int],
        scores: list[Logprobs],
        start: float,
        end: float,
    ) -> tuple[list[Segment], float | None]:
        vocabulary = model.vocabulary
        written = [at for at, token in enumerate(ids) if token >= speech.first_timestamp or vocabulary.has_text(token)]
        found, again = cuts([ids[at] for at in written], speech, start, end)
        whole = vocabulary.decode([token for cut in found for token in cut.tokens]).strip().encode()
        measures = (
            self._options.temperature,
            sum(scores[at].chosen for at in written) / (len(written) + 1),
            len(whole) / len(zlib.compress(whole)),
            sum(math.exp(logprob) for _, logprob in scores[0].top),
        )
        segments = [
            Segment(round(100 * start), round(cut.start, 2), round(cut.end, 2), text, cut.tokens, *measures)
            for cut in found
            if (text := vocabulary.decode(cut.tokens)).strip()
        ]
        return segments, again
