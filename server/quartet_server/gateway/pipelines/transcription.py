"""From a recording to its text: encode it a clip at a time, and decode each clip's windows side by side."""

import math
import zlib
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass

from quartet_server.gateway import pools
from quartet_server.gateway.concurrency import in_order
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.pipelines.subtitles import Segment, split_at_timestamps
from quartet_server.gateway.routing.dispatch import Dispatcher, EncodeCall
from quartet_server.gateway.routing.failover import Failover, GenerationPlan, with_retries
from quartet_server.gateway.routing.media import Clip, WindowMedia
from quartet_server.gateway.routing.stages import request_stages
from quartet_server.gateway.sampling import random_seed
from quartet_server.gateway.text.detokenizer import AnswerText
from quartet_server.gateway.text.prompts import transcription_prompt
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode, Generation, Logprobs, Sampling, TranscriptionCard, TranscriptionOptions

WINDOWS_AT_ONCE = 8  # enough to fill a batch, and few enough that a long recording leaves room for others
# A clip is as long as all before it, within these. The first is short so that text starts soon. The others are long
# because the file is read from its beginning for each, and no longer because their embeddings are held at once.
FIRST_CLIP_SECONDS = 120.0
MAX_CLIP_SECONDS = 900.0
MIN_REMAINDER_SECONDS = 0.3  # a shorter remainder of a window holds no word
_STAGES = request_stages("transcribe", ["audio"])

TranscriptStream = AsyncGenerator[str | Segment, None]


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
        """Yields segments if timestamps are wanted, and otherwise deltas of text that join to the whole."""
        joiner = _WindowJoiner()
        start: float | None = 0.0
        while start is not None:
            end = start + min(max(start, FIRST_CLIP_SECONDS), MAX_CLIP_SECONDS)
            async with AsyncExitStack() as leases:
                clip, encoded = await self._encode_clip(start, end, leases)
                self.seconds = self.seconds or encoded.prepared.seconds
                start = encoded.prepared.rest
                joiner.begin_clip()
                windows = [self._decode_window(clip, number) for number in range(len(encoded.media))]
                async with in_order(windows, WINDOWS_AT_ONCE) as results:
                    async for number, result in results:
                        joined = result if isinstance(result, Segment) else joiner.push(number, result)
                        if joined:
                            yield joined

    async def _encode_clip(self, start: float, end: float, leases: AsyncExitStack) -> tuple[Clip, EncodeCall]:
        """Encodes the recording between two times. The embeddings are kept until `leases` is closed."""
        dispatcher = self._dispatcher

        async def attempt() -> tuple[Clip, EncodeCall]:
            model = await dispatcher.catalog.model(self._model_name, _STAGES)
            model.require_task("transcribe")
            await self._generation(model)  # a wrong option is refused before any work
            leases.enter_context(dispatcher.warming(model))
            request = Encode(
                model.name,
                model.card.fingerprint,
                "audio",
                self._recording,
                cache=self._options.use_cache,
                seconds_limit=self._options.max_seconds,
                clip=(start, end),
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

    async def _decode_window(self, clip: Clip, number: int) -> TranscriptStream:
        """Yields a window's text as it comes or, with timestamps, its segments once it is complete."""
        model = clip.model
        window = WindowMedia(clip, number)
        plan = GenerationPlan(model, await self._generation(model), window)
        text = AnswerText(model.tokenizer, stops=[])
        ids: list[int] = []
        logprobs: list[Logprobs] = []
        async with aclosing(Failover(self._dispatcher, self._context, model.name).stream(plan)) as replies:
            async for tokens in replies:
                if self._options.timestamps:
                    ids += tokens.ids
                    logprobs += tokens.logprobs
                else:
                    delta = "".join(map(text.push, tokens.ids))
                    yield delta + text.rest() if tokens.finish else delta
        if not self._options.timestamps:
            return

        start, end = window.span
        self._languages[start] = _transcription_card(model).language_names.get(ids[0], "english")
        segments, resume_at = self._segments(model, ids, logprobs, start, end)
        for segment in segments:
            yield segment

        # The model left the window's last segment unfinished, so that part becomes a clip of its own.
        if resume_at is not None and end - resume_at > MIN_REMAINDER_SECONDS:
            async with AsyncExitStack() as leases:
                remainder, encoded = await self._encode_clip(resume_at, end, leases)
                if encoded.media:
                    async with aclosing(self._decode_window(remainder, 0)) as results:
                        async for result in results:
                            yield result

    def _segments(
        self, model: ServedModel, ids: list[int], logprobs: list[Logprobs], start: float, end: float
    ) -> tuple[list[Segment], float | None]:
        """Returns a window's segments, and the time from which it must be transcribed again, if any."""
        tokenizer = model.tokenizer
        card = _transcription_card(model)
        positions = [  # all but the header and the end token
            position for position, token in enumerate(ids) if token >= card.first_timestamp or tokenizer.has_text(token)
        ]
        spans, resume_at = split_at_timestamps([ids[position] for position in positions], card, start, end)

        # As in Whisper's own code, these measures are the whole window's.
        window_text = tokenizer.decode([token for span in spans for token in span.tokens]).strip().encode()
        avg_logprob = sum(logprobs[position].chosen for position in positions) / (len(positions) + 1)
        compression_ratio = len(window_text) / len(zlib.compress(window_text))
        no_speech_prob = sum(math.exp(logprob) for _, logprob in logprobs[0].top)

        segments = [
            Segment(
                seek=round(100 * start),
                start=round(span.start, 2),
                end=round(span.end, 2),
                text=tokenizer.decode(span.tokens),
                tokens=span.tokens,
                temperature=self._options.temperature,
                avg_logprob=avg_logprob,
                compression_ratio=compression_ratio,
                no_speech_prob=no_speech_prob,
            )
            for span in spans
        ]
        return [segment for segment in segments if segment.text.strip()], resume_at


class _WindowJoiner:
    """Joins the windows' texts with one space between two windows, and with none at either end of the whole."""

    def __init__(self) -> None:
        self._window: int | None = None
        """The window of the current clip that last gave words."""
        self._gap: str | None = None
        """The white space after the last words, held back until more follow it. None before the first words."""

    def begin_clip(self) -> None:
        self._window = None

    def push(self, window: int, text: str) -> str:
        """Returns what can be given out now of a window's next text."""
        same_window = window == self._window
        words = text.rstrip() if same_window else text.strip()
        if not words:
            if self._gap is not None:
                self._gap += text
            return ""
        if self._gap is None:
            separator = ""
        elif same_window:
            separator = self._gap
        else:
            separator = " "
        self._gap = text[len(text.rstrip()) :]
        self._window = window
        return separator + words


def _transcription_card(model: ServedModel) -> TranscriptionCard:
    assert model.card.transcription is not None
    return model.card.transcription
