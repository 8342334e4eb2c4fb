"""From a recording to its text: encode it a clip at a time, and decode each clip's windows side by side."""

import itertools
import math
import zlib
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from quartet_server.gateway import pools
from quartet_server.gateway.concurrency import in_order
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.pipelines.subtitles import Segment, Word, split_at_timestamps
from quartet_server.gateway.pipelines.window_decoding import WindowDecoder, WindowTokens
from quartet_server.gateway.pipelines.words import separator, split_words
from quartet_server.gateway.routing.dispatch import Dispatcher, EncodeCall
from quartet_server.gateway.routing.failover import with_retries
from quartet_server.gateway.routing.media import Clip, WindowDroppedError
from quartet_server.gateway.routing.stages import request_stages
from quartet_server.gateway.sampling import random_seed
from quartet_server.gateway.text.detokenizer import AnswerText
from quartet_server.gateway.text.prompts import transcription_prompt
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.wire.errors import ServingError, no_alignment_heads
from quartet_server.wire.messages import Encode, Generation, Sampling, TranscriptionCard, TranscriptionOptions

WINDOWS_AT_ONCE = 8  # enough to fill a batch, and few enough that a long recording leaves room for others
# A clip is as long as all before it, within these. The first is short so that text starts soon. The others are long
# because the file is read from its beginning for each, and no longer because their embeddings are held at once.
FIRST_CLIP_SECONDS = 120.0
MAX_CLIP_SECONDS = 900.0
MIN_REMAINDER_SECONDS = 0.3  # a shorter remainder of a window holds no word
_STAGES = request_stages("transcribe", ["audio"])

TranscriptStream = AsyncGenerator[str | Segment | Word, None]


@dataclass(frozen=True)
class TranscriptOptions:
    """What a caller wants of a transcript."""

    max_seconds: int
    """A longer recording is refused."""
    language: str | None = None
    hint: str = ""
    """Text that the model takes to have come before the recording."""
    temperature: float = 0.0
    translate: bool = False
    timestamps: bool = False
    word_timestamps: bool = False
    """This needs `timestamps` too."""
    vad_filter: bool | None = None
    """Whether windows without speech are left out. None takes the model's default."""
    use_cache: bool = True


class Transcription:
    """The work on one recording. Its length and its language are known once its stream has ended."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        context: RequestContext,
        model_name: str,
        recording: bytes,
        options: TranscriptOptions,
    ) -> None:
        self.seconds = 0.0
        self._dispatcher = dispatcher
        self._context = context
        self._model_name = model_name
        self._recording = recording
        self._options = options
        self._languages: dict[float, str] = {}
        """Each window's language, by the second at which it starts."""

    @property
    def language(self) -> str:
        """The name of the first window's language."""
        return self._languages[min(self._languages)] if self._languages else "english"

    async def text(self) -> str:
        async with aclosing(self.stream()) as deltas:
            return "".join([delta async for delta in deltas if isinstance(delta, str)])

    async def stream(self) -> TranscriptStream:
        """Yields deltas of text that join to the whole, and among them any segments and words that are wanted."""
        previous_text = ""
        start: float | None = 0.0
        while start is not None:
            end = start + min(max(start, FIRST_CLIP_SECONDS), MAX_CLIP_SECONDS)
            async with AsyncExitStack() as leases:
                clip, encoded = await self._encode_clip(start, end, leases)
                self.seconds = self.seconds or encoded.prepared.seconds
                start = encoded.prepared.rest
                windows = [self._decode_window(clip, number) for number in range(len(encoded.media))]
                async with in_order(windows, WINDOWS_AT_ONCE) as results:
                    async for _, window in results:
                        deltas = _trimmed(window.deltas)
                        if deltas:
                            text = "".join(deltas)
                            deltas[0] = separator(previous_text, text) + deltas[0]
                            previous_text = text
                        for result in (*deltas, *window.timed_parts):
                            yield result

    async def _encode_clip(self, start: float, end: float, leases: AsyncExitStack) -> tuple[Clip, EncodeCall]:
        """Encodes the recording between two times. The embeddings are kept until `leases` is closed."""
        dispatcher = self._dispatcher

        async def attempt() -> tuple[Clip, EncodeCall]:
            model = await dispatcher.catalog.model(self._model_name, _STAGES)
            model.require_task("transcribe")
            await self._generation(model)  # a wrong option is refused before any work
            leases.enter_context(dispatcher.warming(model))
            vad_filter = self._options.vad_filter
            if vad_filter is None:
                vad_filter = dispatcher.catalog.settings(model.name).defaults.vad_filter
            request = Encode(
                model.name,
                model.card.fingerprint,
                "audio",
                self._recording,
                cache=self._options.use_cache,
                seconds_limit=self._options.max_seconds,
                clip=(start, end),
                vad_filter=vad_filter,
            )
            clip = Clip(dispatcher, self._context, model, request, leases)
            return clip, await clip.encoded()

        return await with_retries(dispatcher, self._model_name, attempt)

    async def _generation(self, model: ServedModel) -> Generation:
        return await pools.prompts.run(len(self._options.hint), self._window_generation, model)

    def _window_generation(self, model: ServedModel) -> Generation:
        options = self._options
        card = _transcription_card(model)
        if options.translate and not card.languages:
            raise ServingError(400, f'Model "{model.name}" knows only English, and cannot translate.', param="model")
        if options.word_timestamps and card.aligns is False:
            raise no_alignment_heads(model.name)
        prompt, language_token = transcription_prompt(model, card, options.language, options.hint)
        return Generation(
            model.name,
            model.card.fingerprint,
            prompt,
            max_tokens=model.card.context - len(prompt),
            sampling=Sampling(seed=random_seed(), temperature=options.temperature),
            top_logprobs=0 if options.timestamps else None,
            reported=[card.no_speech_token] if options.timestamps and card.no_speech_token else [],
            transcription=TranscriptionOptions(language_token, options.translate, options.timestamps),
        )

    async def _decode_window(self, clip: Clip, number: int) -> AsyncGenerator["_WindowText", None]:
        """Yields a window's text, and then that of any part of it that the model has left unfinished."""
        model = clip.model
        card = _transcription_card(model)
        generation = await self._generation(model)
        if self._options.word_timestamps:
            start, end = clip.spans[number]
            timed = replace(generation.transcription, aligned_ticks=_whole_ticks(end - start, card))
            generation = replace(generation, transcription=timed)
        try:
            window = await WindowDecoder(self._dispatcher, self._context, clip, number).decode(generation)
        except WindowDroppedError:
            return
        if not self._options.timestamps:
            text = AnswerText(model.tokenizer, stops=[])
            yield _WindowText([*map(text.push, window.text_ids), text.rest()])
            return

        start, end = clip.spans[number]
        self._languages[start] = card.language_names.get(window.ids[0], "english")
        written_language = "english" if self._options.translate else self._languages[start]
        timed_parts, resume_at = _timed_parts(model, window, start, end, written_language)
        yield _WindowText([part.text for part in timed_parts if isinstance(part, Segment)], timed_parts)

        # The model left the window's last segment unfinished, so that part becomes a clip of its own.
        if resume_at is not None and end - resume_at > MIN_REMAINDER_SECONDS:
            async with AsyncExitStack() as leases:
                remainder, encoded = await self._encode_clip(resume_at, end, leases)
                if encoded.media:
                    async with aclosing(self._decode_window(remainder, 0)) as results:
                        async for result in results:
                            yield result


class _WindowText(NamedTuple):
    deltas: list[str]
    timed_parts: Sequence[Segment | Word] = ()


def _timed_parts(
    model: ServedModel, window: WindowTokens, start: float, end: float, language: str
) -> tuple[list[Segment | Word], float | None]:
    """Returns a window's segments, each followed by any words, and the time from which to transcribe it again."""
    tokenizer = model.tokenizer
    card = _transcription_card(model)
    ids = window.ids
    positions = [  # all but the header and the end token
        position for position, token in enumerate(ids) if token >= card.first_timestamp or tokenizer.has_text(token)
    ]
    spans, resume_at = split_at_timestamps([ids[position] for position in positions], card, start, end)

    # As in Whisper's own code, these measures are the whole window's.
    window_text = tokenizer.decode([token for span in spans for token in span.tokens]).strip().encode()
    avg_logprob = sum(window.logprobs[position].chosen for position in positions) / (len(positions) + 1)
    compression_ratio = len(window_text) / len(zlib.compress(window_text))
    no_speech_prob = sum(math.exp(logprob) for _, logprob in window.logprobs[0].top)

    # The token at a position is spoken from `times[position]` to `times[position + 1]`.
    times = [round(min(end, start + tick * card.tick), 2) for tick in (0, *window.ticks)]
    text_positions = iter(window.text_positions)
    parts: list[Segment | Word] = []
    for span in spans:
        segment = Segment(
            seek=round(100 * start),
            start=round(span.start, 2),
            end=round(span.end, 2),
            text=tokenizer.decode(span.tokens),
            tokens=span.tokens,
            temperature=window.temperature,
            avg_logprob=avg_logprob,
            compression_ratio=compression_ratio,
            no_speech_prob=no_speech_prob,
        )
        if segment.text.strip():
            parts.append(segment)
        if window.ticks:
            own_positions = list(itertools.islice(text_positions, len(span.tokens)))
            parts += [
                Word(text.strip(), times[own_positions[first]], times[own_positions[last] + 1])
                for text, first, last in split_words(span.tokens, tokenizer.decode, language)
                if text.strip()
            ]
    return parts, resume_at


def _whole_ticks(seconds: float, card: TranscriptionCard) -> int:
    """Counts as transformers does: a tick is two frames of the spectrum, and a frame that has begun counts."""
    return max(1, math.ceil(round(2 * seconds / card.tick, 6)) // 2)


def _trimmed(deltas: list[str]) -> list[str]:
    """Returns the deltas that are left of a text without the white space at its ends."""
    text = "".join(deltas)
    first = len(text) - len(text.lstrip())
    last = len(text.rstrip())
    bounds = itertools.pairwise(itertools.accumulate(map(len, deltas), initial=0))
    return list(filter(None, (text[max(start, first) : min(end, last)] for start, end in bounds)))


def _transcription_card(model: ServedModel) -> TranscriptionCard:
    assert model.card.transcription is not None
    return model.card.transcription
