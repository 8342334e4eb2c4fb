"""Admission, segments, encoder batches and their caches, in four separate pods."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.chat import ask, check, crowded_by_choices, question, transcribe
from tests.support.deployment import FOUR_ROLES, eventually, serve
from tests.support.prompts import picture, sound

OMNI = "qwen2.5-omni"
BROKEN = "infinite embedding"
POOL_TOKENS = 4608
TOKEN_BYTES = 2 * 2 * 2 * 12 * 4  # keys and values, of 2 layers, 2 heads of 12, in float32
SEEDED_SAMPLING = {"temperature": 1.3, "seed": 7, "top_p": 0.95, "frequency_penalty": 0.3, "presence_penalty": 0.2}


@pytest.fixture(scope="module")
def pods(zoo, tmp_path_factory):
    models = [zoo.model(OMNI), zoo.model("whisper"), zoo.model("llama", kvCache={"size": POOL_TOKENS * TOKEN_BYTES})]
    models.append(zoo.model(BROKEN))
    with serve(tmp_path_factory.mktemp("scheduling"), {"models": models, **FOUR_ROLES}) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def segmented(zoo, tmp_path_factory):
    models = [zoo.model(OMNI), zoo.model("llama", kvCache={"size": 512 * TOKEN_BYTES})]
    with serve(tmp_path_factory.mktemp("segments"), {"models": models, "decode": {"segmentTokens": 16}}) as deployment:
        yield deployment


def requests_in(pods, role):
    return [pods.metric(role, f"quartet_requests_{state}") for state in ("running", "waiting")]


def test_once_answers_are_known_to_be_short_many_more_run_at_once_and_long_ones_still_finish(pods, zoo):
    # The tiny model has no end token, so a stop string ends the answer near its hundredth.
    text = ask(pods, "llama", ["Hi"], max_tokens=105, **SEEDED_SAMPLING).choices[0].message.content

    def short(_):
        return ask(pods, "llama", ["Hi"], max_tokens=4000, stop=text[-8:], **SEEDED_SAMPLING).usage.completion_tokens

    with ThreadPoolExecutor(30) as pool:
        assert all(90 < length <= 105 for length in pool.map(short, range(100)))
        with pods.suspended("prefill"):  # so that those who are admitted stay
            lengths = pool.map(short, range(30))
            eventually(lambda: sum(requests_in(pods, "decode")) == 30)
            transcribe(pods, sound(0))  # decode has then judged all that came before
            running, _ = requests_in(pods, "decode")
        list(lengths)
        print(f"{running} requests ran at once")
        assert running >= 5 * (POOL_TOKENS // 2048)  # even a worst case that ends with the segment admits only two

        with pods.growth("decode", "paused", model="llama") as grown:
            list(pool.map(lambda n: check(pods, "llama", zoo["llama"], [f"Hi {n}"], max_tokens=500), range(20)))
    assert grown[0] > 0
    eventually(pods.idle)


@pytest.mark.parametrize("stream", [False, True])
def test_segments_give_the_unsegmented_text(pods, segmented, zoo, stream):
    options = {**SEEDED_SAMPLING, "max_tokens": 200, "extra_body": {"repetition_penalty": 1.1}}
    parts = question(zoo[OMNI])
    stop = ask(pods, OMNI, parts, **options).choices[0].message.content[100:106]
    whole = ask(pods, OMNI, parts, stop=stop, **options)
    assert whole.choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens > 5 * 16
    if stream:
        *chunks, last = ask(
            segmented, OMNI, parts, stop=stop, stream=True, stream_options={"include_usage": True}, **options
        )
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    else:
        last = ask(segmented, OMNI, parts, stop=stop, **options)
        text = last.choices[0].message.content
    assert text == whole.choices[0].message.content
    assert last.usage.prompt_tokens == whole.usage.prompt_tokens
    assert last.usage.total_tokens == whole.usage.total_tokens
    eventually(segmented.idle)


def test_segments_that_find_their_pod_full_wait_and_go_on_unchanged(pods, segmented):
    def tokens(deployment, number):
        return ask(deployment, "llama", [f"Hi {number}"], max_tokens=250, **SEEDED_SAMPLING).choices[0].token_ids

    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(tokens, [segmented] * 5, range(5))) == list(pool.map(tokens, [pods] * 5, range(5)))
    assert segmented.gateway_metric("moves_total", reason="full") > 0


def test_a_request_is_answered_before_any_of_anothers_128_choices_ends(pods, zoo):
    with crowded_by_choices(pods, OMNI):
        check(pods, OMNI, zoo[OMNI], ["Why?"])


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_request_whose_logits_are_not_finite_fails_alone_with_the_cause(pods, zoo, temperature):
    opening = f"{temperature} and so on. " * 5
    with ThreadPoolExecutor(2) as pool:
        with pods.suspended("prefill"):  # so that the two share a step
            broken = pool.submit(ask, pods, BROKEN, [opening + "~"], temperature=temperature)
            neighbour = pool.submit(check, pods, BROKEN, zoo[BROKEN], ["Why?"])
            eventually(lambda: sum(requests_in(pods, "prefill")) == 2)
        with pytest.raises(openai.InternalServerError, match="not finite") as raised:
            broken.result()
        neighbour.result()
    assert raised.value.code == "non_finite_output"
    check(pods, BROKEN, zoo[BROKEN], [opening + "Why?"])


@pytest.mark.parametrize("role", ["visual", "audio"])
def test_the_files_of_eight_requests_that_are_queued_together_run_as_one_batch(pods, zoo, role):
    files = [picture(100 + n, (1200 + n, 900)) if role == "visual" else sound(100 + n, 0.3) for n in range(8)]
    with pods.growth(role, "steps", "encoded_items") as grown, ThreadPoolExecutor(8) as pool:
        with pods.suspended(role):
            replies = pool.map(lambda file: check(pods, OMNI, zoo[OMNI], [file, "Why?"]), files)
            eventually(lambda: sum(requests_in(pods, role)) == 8)
        list(replies)
    assert grown == [1, 8]


def test_images_and_sound_are_encoded_at_the_same_time(pods, zoo):
    with ThreadPoolExecutor(1) as pool, pods.suspended("visual"), pods.suspended("audio"):
        reply = pool.submit(check, pods, OMNI, zoo[OMNI], question(zoo[OMNI], 200))
        eventually(lambda: [sum(requests_in(pods, role)) for role in ("visual", "audio")] == [2, 2])
    reply.result()


@pytest.mark.parametrize(("bypass", "encoded"), [(False, 1), (True, 3)])
def test_a_repeated_image_runs_no_encoder_unless_the_caches_are_bypassed(pods, zoo, bypass, encoded):
    image = picture(300 + bypass)
    options = {"extra_body": {"disable_prompt_cache": bypass}}
    with pods.growth("visual", "encoded_items") as grown:
        check(pods, OMNI, zoo[OMNI], ["Twice:", image, image], **options)
        check(pods, OMNI, zoo[OMNI], ["Again:", image], **options)
    assert grown == [encoded]


def test_the_second_turn_computes_and_hands_off_only_what_is_new(pods, zoo):
    with pods.growth("prefill", "prefill_tokens", "handoff_bytes") as grown:
        first = check(pods, "llama", zoo["llama"], ["A long story. " * 100])
        second = check(pods, "llama", zoo["llama"], ["A long story. " * 100 + "And then?"])
    cached = second.usage.prompt_tokens_details.cached_tokens
    computed = first.usage.prompt_tokens + second.usage.prompt_tokens - cached
    prefill_tokens, handoff_bytes = grown
    assert cached > 1400 - 32
    assert prefill_tokens == computed
    assert handoff_bytes == pytest.approx(computed * TOKEN_BYTES, rel=0.01)


def test_the_parts_of_an_evicted_model_load_side_by_side(pods, zoo):
    roles = ("visual", "prefill", "decode")
    assert [pods.order(role, "evict", OMNI)["done"] for role in roles] == [True] * 3

    def states_that_the_gateway_sees():
        reports = [pod["report"] for pod in pods.status()["pods"]]
        return {report["models"][OMNI]["state"] for report in reports if report["role"] in roles}

    eventually(lambda: states_that_the_gateway_sees() == {"evicted"})
    with ThreadPoolExecutor(1) as pool, pods.suspended("visual"):  # so the request itself gets no further than that
        reply = pool.submit(check, pods, OMNI, zoo[OMNI], [picture(400), "Why?"])
        eventually(lambda: all(pods.metric(role, "quartet_model_resident", model=OMNI) for role in roles[1:]))
        assert pods.metric("visual", "quartet_model_resident", model=OMNI) == 0
    reply.result()
