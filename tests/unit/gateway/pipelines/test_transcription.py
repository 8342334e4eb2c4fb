"""From a recording to its text."""

import asyncio

import openai
import pytest
from msgspec.structs import replace

from quartet_server.contract.settings import GatewayModel, RequestDefaults
from quartet_server.gateway.pipelines.transcription import WINDOWS_AT_ONCE
from quartet_server.wire import messages as wire
from tests.unit.gateway.client_calls import transcribe
from tests.unit.gateway.scripted import END, TOKENIZER, TRANSCRIPTION, Worker, gateway_before, until

pytestmark = pytest.mark.timeout(60)

LOOP = "and then the cat sat, " * 20
WORDS = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}


class Listener(Worker):
    """Each word of a recording is a window of 10 seconds. `says` gives its text, from that word and the temperature.

    Without the voice filter, a word in brackets is a window too. A token has been said at the tick of its number.
    """

    def __init__(self, says, logprob=-2.0, aligns=True):
        super().__init__()
        card = replace(TRANSCRIPTION, aligns=aligns)
        self.cards["speech"] = replace(self.cards["speech"], context=1000, transcription=card)
        self.says = says
        self.logprob = logprob
        self.knows_vad_filter = True

    def _encode(self, request):
        filters = request.vad_filter and self.knows_vad_filter
        windows = [item for item in enumerate(request.data.decode().split()) if not (filters and item[1][0] == "(")]
        spans = [(10.0 * number, 10.0 * number + 10) for number, _ in windows]
        yield "prepared", wire.Prepared([wire.MediaRef(word, 1) for _, word in windows], seconds=1.5, spans=spans)
        yield "encoded", wire.Encoded()

    def _generate(self, request):
        generation = request.generation
        text = self.says(generation.media[0].key, generation.sampling.temperature)
        ids = [*TOKENIZER.encode(text).ids, END][: generation.max_tokens]
        logprobs = [] if generation.top_logprobs is None else [wire.Logprobs(self.logprob, [])]
        for count, token in list(enumerate(ids, 1))[len(generation.generated) :]:
            finish = "stop" if token == END else "length" if count == len(ids) else None
            ticks = list(range(1, count + 1)) if finish and generation.transcription.aligned_ticks else []
            yield f"token {count}", wire.Tokens([token], finish, logprobs=logprobs, ticks=ticks)


async def heard(worker, recording=b"window", **options):
    async with gateway_before(worker) as gateway:
        return await transcribe(gateway, recording, **options)


def temperatures(worker):
    return [call.generation.sampling.temperature for call in worker.seen["generate"]]


async def test_windows_are_decoded_a_few_at_once_and_joined_in_order(gateway, worker):
    words = " ".join(str(7**power) for power in range(20, 0, -1))
    worker.cues["token 2"] = go = asyncio.Event()
    transcribing = transcribe(gateway, words.encode(), response_format="text")
    await until(lambda: worker.reached["token 2"] >= WINDOWS_AT_ONCE)
    assert worker.open == {"card": 0, "encode": 1, "generate": WINDOWS_AT_ONCE}
    go.set()
    assert await transcribing == words + "\n"
    assert {call.generation.sampling.temperature for call in worker.seen["generate"]} == {0}
    await until(lambda: not worker.open.total())


@pytest.mark.parametrize("response_format", ["json", "verbose_json"])
async def test_a_window_that_does_not_loop_is_decoded_once(response_format):
    worker = Listener(lambda word, _: " the cat sat on the mat, and the cat sat still ")
    assert (await heard(worker, response_format=response_format)).text == worker.says("", 0).strip()
    assert temperatures(worker) == [0]


async def test_a_loop_is_broken_off_and_none_of_it_is_streamed():
    worker = Listener(lambda word, temperature: LOOP if word == "bad" and temperature < 0.4 else f" a {word} one")
    worker.cues[f"token {len(TOKENIZER.encode(LOOP).ids) // 2}"] = asyncio.Event()  # no loop gets further than this
    async with gateway_before(worker) as gateway:
        *deltas, done = [event async for event in await transcribe(gateway, b"good bad last", stream=True)]
        await until(lambda: not worker.open.total())
    assert "".join(event.delta for event in deltas) == done.text == "a good one a bad one a last one"
    assert temperatures(worker)[-2:] == [0.2, 0.4]
    assert len(worker.seen["encode"]) == 1


async def test_retries_have_the_same_seeds_every_time_and_segments_name_their_temperature():
    worker = Listener(lambda _, temperature: LOOP if temperature < 0.6 else "the mat")
    async with gateway_before(worker) as gateway:
        for _ in range(2):
            (segment,) = (await transcribe(gateway, response_format="verbose_json")).segments
            assert segment.temperature == 0.6
    retries = [call.generation.sampling for call in worker.seen["generate"] if call.generation.sampling.temperature]
    assert retries[:3] == retries[3:]


async def test_a_retry_that_still_stammers_is_not_taken():
    texts = {0: LOOP, 0.2: "Good morning, said the cat cat cat cat cat."}
    assert (await heard(Listener(lambda _, temperature: texts.get(temperature, "the mat")))).text == "the mat"


async def test_retries_rise_from_the_requests_own_temperature():
    worker = Listener(lambda _, temperature: LOOP if temperature < 1 else "the mat")
    await heard(worker, temperature=0.7, response_format="srt")
    assert temperatures(worker) == [0.7, 0.8, 1]


@pytest.mark.parametrize("options", [{}, WORDS], ids=["text", "words"])
async def test_a_window_that_loops_at_every_temperature_keeps_what_came_before(options):
    result = await heard(Listener(lambda *_: "Good morning. " + LOOP), **options)
    assert result.text == "Good morning. and then the cat sat,"
    if options:
        assert [word.word for word in result.words] == result.text.split()


async def test_a_repetition_that_the_model_is_sure_of_is_kept_if_there_was_time_to_say_it():
    chant = "and then the cat sat, " * 7
    assert (await heard(Listener(lambda *_: chant, logprob=-0.1))).text == chant.strip()
    assert (await heard(Listener(lambda *_: chant, logprob=-2))).text == "and then the cat sat,"
    assert (await heard(Listener(lambda *_: 3 * chant, logprob=-0.1))).text == "and then the cat sat,"


@pytest.mark.parametrize("response_format", ["json", "verbose_json"])
@pytest.mark.parametrize(
    ("recording", "text"),
    [
        ("你好, 2020年。 世界", "你好,2020年。世界"),
        ("こんにちは カタカナ", "こんにちはカタカナ"),
        ("สวัสดี ครับ", "สวัสดีครับ"),
        ("안녕 하세요", "안녕 하세요"),
        ("Привет, 12 мир", "Привет, 12 мир"),
    ],
)
async def test_windows_are_joined_as_their_script_joins_words(recording, text, response_format):
    worker = Listener(lambda word, _: f" {word}")
    assert (await heard(worker, recording.encode(), response_format=response_format)).text == text


@pytest.mark.parametrize(
    ("default", "asked", "text"),
    [(True, None, "a"), (True, False, "a (b)"), (False, None, "a (b)"), (False, True, "a")],
)
async def test_the_request_or_else_the_model_says_whether_voices_are_detected(default, asked, text):
    models = [GatewayModel(name="speech", defaults=RequestDefaults(vad_filter=default))]
    async with gateway_before(Listener(lambda word, _: word), models=models) as gateway:
        fields = {} if asked is None else {"vad_filter": asked}
        assert (await transcribe(gateway, b"a (b)", extra_body=fields)).text == text


@pytest.mark.parametrize("is_new_at_first", [False, True])
async def test_windows_keep_their_places_when_another_release_encodes_the_clip_again(is_new_at_first):
    worker = Listener(lambda word, _: word)
    worker.knows_vad_filter = is_new_at_first
    worker.cues["encoded"] = go = asyncio.Event()
    worker.cues["token 1"] = wire.Failure(503, "The encoder is gone.", "embedding_gone")
    async with gateway_before(worker) as gateway:
        transcribing = transcribe(gateway, b"(music) one two")
        await until(lambda: worker.reached["encoded"])
        worker.knows_vad_filter = not is_new_at_first
        worker.cues["encoded"] = go_again = asyncio.Event()
        go.set()
        await until(lambda: worker.reached["token 1"] == (2 if is_new_at_first else 3))
        del worker.cues["token 1"]
        go_again.set()
        assert (await transcribing).text == "one two"


async def test_a_words_times_are_counted_from_its_windows_start():
    result = await heard(Listener(lambda word, _: word), b"7 (music) 8", **WORDS)
    assert [(word.word, word.start, word.end) for word in result.words] == [("7", 0, 0.02), ("8", 20, 20.02)]


async def test_words_are_refused_before_any_work_where_they_cannot_be_given():
    worker = Listener(lambda word, _: word, aligns=False)
    async with gateway_before(worker) as gateway:
        with pytest.raises(openai.BadRequestError, match="alignment_heads"):
            await transcribe(gateway, **WORDS)
        with pytest.raises(openai.BadRequestError, match="verbose_json"):
            await transcribe(gateway, **WORDS | {"response_format": "srt"})
    assert not worker.seen["encode"]


async def test_words_are_never_asked_of_a_release_that_would_pass_over_them():
    worker = Listener(lambda word, _: word, aligns=None)
    worker.features.remove("word_timestamps")
    async with gateway_before(worker) as gateway:
        with pytest.raises(openai.InternalServerError, match="too old for word_timestamps"):
            await transcribe(gateway, **WORDS)
    assert not worker.seen["generate"]
