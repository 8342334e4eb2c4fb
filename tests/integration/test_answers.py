"""With real weights and over HTTP, the tokens are transformers' own."""

import functools
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from quartet_server.contract.settings import HubSource
from quartet_server.kernels.choice import select_backend
from quartet_server.media.audio import decode_audio
from quartet_server.storage.download import fetch
from tests.support.deployment import FOUR_ROLES, ONE_POD, SMOLLM, SMOLVLM, WHISPER, serve
from tests.support.engine import Engine, generation, load_decoder, reference_logits
from tests.support.media import sample
from tests.support.prompts import CONVERSATIONS, image_part, picture

pytestmark = pytest.mark.long

ANSWER_TOKENS = 16
# The pictures that go with some conversations, by number.
# 17 has two images, and 18's lies across the end of a prefill chunk.
PICTURES = {1: [picture(1)], 17: [picture(2, (90, 400)), picture(3)], 18: [picture(4)]}
TEXT_BEFORE_PICTURES = {18: 700}  # characters


def folder(repo):
    return fetch(HubSource(repo=repo))


def messages(model, number, make_image_part):
    """Returns a conversation, with its pictures if the model can see."""
    conversation = CONVERSATIONS[number]
    if model == SMOLLM or number not in PICTURES:
        return conversation
    text = conversation[0]["content"]
    cut = TEXT_BEFORE_PICTURES.get(number, 0)
    before = [{"type": "text", "text": text[:cut]}] if cut else []
    images = [make_image_part(image) for image in PICTURES[number]]
    return [{"role": "user", "content": [*before, *images, {"type": "text", "text": text[cut:]}]}]


@functools.cache
def reference(repo):
    """Returns transformers' processor and its model in float32."""
    processor_class = transformers.AutoTokenizer if repo == SMOLLM else transformers.AutoProcessor
    model_class = transformers.AutoModelForCausalLM if repo == SMOLLM else transformers.AutoModelForImageTextToText
    return processor_class.from_pretrained(folder(repo)), model_class.from_pretrained(folder(repo), dtype=torch.float32)


@functools.cache
def reference_inputs(repo, number):
    """Returns transformers' prompt for a conversation, and its images as keyword arguments for the model."""
    processor, _ = reference(repo)
    conversation = messages(repo, number, lambda image: {"type": "image"})
    text = processor.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
    media = {"images": PICTURES[number], "do_image_splitting": False} if repo == SMOLVLM and number in PICTURES else {}
    inputs = processor(text=text, add_special_tokens=False, return_tensors="pt", **media)
    return inputs["input_ids"][0].tolist(), {name: inputs[name] for name in inputs if name.startswith("pixel")}


@functools.cache
def expected_logits(repo, number, answer):
    prompt, pixels = reference_inputs(repo, number)
    _, model = reference(repo)
    return reference_logits(model, prompt, list(answer), **pixels)


@pytest.fixture(scope="module", params=[ONE_POD, FOUR_ROLES], ids=["one pod", "split"])
def exact(request, tmp_path_factory):
    """A deployment with float32 KV, under which greedy answers equal transformers'."""
    models = [
        {"uri": f"hf://{repo}", "imageDetail": "low", "kvCache": {"dtype": "float32"}} for repo in (SMOLLM, SMOLVLM)
    ]
    with serve(tmp_path_factory.mktemp("exact"), {"models": models, **request.param}) as deployment:
        yield deployment


def ask(deployment, repo, number):
    """Returns the ids of the prompt and the greedy answer. No cache is used, so a batch computes its prompts too."""
    reply = deployment.client.chat.completions.create(
        model=repo,
        messages=messages(repo, number, image_part),
        temperature=0,
        max_tokens=ANSWER_TOKENS,
        extra_body={"return_token_ids": True, "disable_prompt_cache": True},
    )
    return reply.prompt_token_ids, reply.choices[0].token_ids


@pytest.mark.parametrize("repo", [SMOLLM, SMOLVLM], ids=["SmolLM2", "SmolVLM"])
@pytest.mark.parametrize("at_once", [1, 16], ids=["alone", "batch of 16"])
def test_greedy_tokens_equal_transformers(exact, repo, at_once):
    steps_before = exact.metric("decode", "quartet_steps_total", model=repo, part="decoder")
    with ThreadPoolExecutor(at_once) as pool:
        replies = list(pool.map(lambda number: ask(exact, repo, number), range(len(CONVERSATIONS))))
    steps = exact.metric("decode", "quartet_steps_total", model=repo, part="decoder") - steps_before

    _, model = reference(repo)
    end = model.generation_config.eos_token_id
    for number, (prompt, answer) in enumerate(replies):
        assert prompt == reference_inputs(repo, number)[0], number
        assert answer == expected_logits(repo, number, tuple(answer)).argmax(-1).tolist(), number
        assert end not in answer[:-1]
        assert answer[-1] == end or len(answer) == ANSWER_TOKENS
    assert len(replies) == 20
    longest_prompt, _ = replies[-1]
    assert 1900 < len(longest_prompt) <= 2000
    shared_steps = steps < sum(len(answer) - 1 for _, answer in replies)
    assert shared_steps == (at_once > 1)


@pytest.mark.parametrize("repo", [SMOLLM, SMOLVLM], ids=["SmolLM2", "SmolVLM"])
def test_the_default_float16_kv_moves_no_logit_by_a_tenth(repo):
    backend = select_backend(torch.device("cpu"), None, torch.bfloat16)
    engine = Engine(load_decoder(folder(repo), backend), kv_dtype=backend.kv_dtype)
    numbers = [0, 2, 6, 11, 16, 19]
    for number in numbers:
        prompt, _ = reference_inputs(repo, number)
        engine.start(number, generation(prompt, ANSWER_TOKENS))
    engine.run()
    errors = [
        torch.stack(engine.logits[number]) - expected_logits(repo, number, tuple(engine.answer(number)))
        for number in numbers
    ]
    largest = float(torch.cat(errors).abs().max())
    print(f"largest error of a logit: {largest:.4f}")
    assert largest < 0.1


def test_three_ranks_give_transformers_answer_and_each_holds_a_third(tmp_path):
    models = [{"uri": f"hf://{SMOLLM}", "kvCache": {"dtype": "float32"}}]
    with serve(tmp_path, {"models": models, "decode": {"tensorParallel": 3}}) as deployment:
        for number in (1, 2, 17):
            _, answer = ask(deployment, SMOLLM, number)
            assert answer == expected_logits(SMOLLM, number, tuple(answer)).argmax(-1).tolist()
        held = [deployment.metric("decode", "quartet_weight_bytes", rank=rank) for rank in "012"]
    assert held == [pytest.approx((folder(SMOLLM) / "model.safetensors").stat().st_size / 3, rel=0.01)] * 3


def test_recordings_decoded_together_equal_transformers(split):
    def transcribe(file):
        return split.client.audio.transcriptions.create(model="whisper", file=file).text

    files = [sample(f"speech/librivox-{number}.wav") for number in ("0870", "0880", "0930")]
    with ThreadPoolExecutor(len(files)) as pool:
        texts = list(pool.map(transcribe, files))

    processor = transformers.AutoProcessor.from_pretrained(folder(WHISPER))
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder(WHISPER), dtype=torch.float32)
    for file, text in zip(files, texts, strict=True):
        with wave.open(str(file)) as sound:
            samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / np.float32(32768)
        tokens = model.generate(**processor(samples, sampling_rate=16000, return_tensors="pt"), task="transcribe")
        assert text == processor.decode(tokens[0], skip_special_tokens=True).strip()


def test_each_pod_holds_only_its_own_part(split):
    def parts(role):
        return {
            (model, part)
            for model in ("chat", "text", "whisper")
            for part in ("visual", "audio", "decoder")
            if split.metric(role, "quartet_weight_bytes", model=model, part=part)
        }

    assert parts("visual") == {("chat", "visual")}
    assert parts("audio") == {("whisper", "audio")}
    assert parts("prefill") == {("chat", "decoder"), ("text", "decoder")}
    assert parts("decode") == {("chat", "decoder"), ("text", "decoder"), ("whisper", "decoder")}
    held = sum(split.metric(role, "quartet_weight_bytes", model="chat") for role in ("visual", "decode"))
    assert held == pytest.approx((folder(SMOLVLM) / "model.safetensors").stat().st_size, rel=0.02)


@pytest.mark.parametrize("task", ["transcribe", "translate"])
def test_timed_segments_and_translations_equal_transformers(split, task):
    """English that is said to be German comes out otherwise for each task, so the header is seen to matter."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    file = sample("speech/jfk.wav")
    file_seconds = 11
    language = {"language": "de"}
    features = processor(decode_audio(file.read_bytes(), 16_000, 60).samples, sampling_rate=16_000, return_tensors="pt")
    generated = model.generate(**features, **language, task=task, return_timestamps=True, return_segments=True)
    expected = generated["segments"][0]
    expected_texts = [processor.decode(segment["tokens"], skip_special_tokens=True) for segment in expected]
    expected_ends = [min(file_seconds, float(segment["end"])) for segment in expected]

    route = split.client.audio.transcriptions if task == "transcribe" else split.client.audio.translations
    segments = route.create(model="whisper", file=file, response_format="verbose_json", extra_body=language).segments
    assert [segment.text for segment in segments] == expected_texts
    assert [segment.end for segment in segments] == pytest.approx(expected_ends, abs=0.01)
