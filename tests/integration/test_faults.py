"""Pods and ranks die, hang and drain, and clients leave. Whoever stays gets transformers' answer."""

import contextlib
import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from quartet_server.contract.roles import Role
from tests.support.chat import TOLERANCE, ask, check, question, transcribe
from tests.support.deployment import FOUR_ROLES, eventually, serve
from tests.support.prompts import content, picture, sound, user

pytestmark = pytest.mark.long

OMNI = "qwen2.5-omni"


@pytest.fixture(scope="module")
def deployment(zoo, tmp_path_factory):
    spec = {"models": [zoo.model(OMNI), zoo.model("llama"), zoo.model("whisper")], **FOUR_ROLES}
    spec |= {"prefill": {"tensorParallel": 2, "stallTimeout": "8s"}, "decode": {"replicas": 2, "segmentTokens": 16}}
    with serve(tmp_path_factory.mktemp("faults"), spec) as deployment:
        yield deployment


@pytest.fixture
def pods(deployment):
    """Afterwards, every page, queue and process must be as it was."""

    def processes():
        children = psutil.Process(deployment.process.pid).children(recursive=True)
        return sorted((child.name(), child.status() == psutil.STATUS_ZOMBIE) for child in children)

    before = processes()
    yield deployment
    eventually(deployment.healthy, seconds=240)
    eventually(deployment.idle)
    assert deployment.gateway_metric("open_requests") == deployment.gateway_metric("held_requests") == 0
    assert processes() == before


def assert_greedy(reference, parts, answer, length):
    """Another number of ranks sums in another order, which may settle a near tie the other way."""
    _, logits = reference.logits(parts, answer)
    assert len(answer) == length
    assert (logits.amax(-1) - logits[range(length), answer]).max() < TOLERANCE


@contextlib.contextmanager
def leaving(pods, model, parts):
    """Sends a request, and hangs up at the end of the block."""
    body = {"model": model, "messages": [user(content(parts))], "stream": True, "max_tokens": 4000}
    with contextlib.closing(http.client.HTTPConnection(pods.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        yield connection


@pytest.mark.parametrize("role", Role)
def test_a_client_that_leaves_in_any_stage_ends_the_work(pods, zoo, role):
    with pods.suspended(role):
        with leaving(pods, OMNI, question(zoo[OMNI], 10 * list(Role).index(role))):
            eventually(lambda: pods.metric(role, "quartet_requests_waiting"))
        eventually(pods.idle)
    check(pods, OMNI, zoo[OMNI], question(zoo[OMNI], 10 * list(Role).index(role)))


def test_a_rank_that_hangs_is_replaced_and_decode_stands_in_for_prefill_meanwhile(pods, zoo):
    (follower,) = pods.ranks("prefill", "--rank=1")
    follower.suspend()
    with pods.growth("decode", "fallback_prefills", "prefill_tokens") as grown:
        reply = check(pods, OMNI, zoo[OMNI], question(zoo[OMNI], 50))
    assert grown == [1, reply.usage.prompt_tokens]
    eventually(lambda: not follower.is_running())
    eventually(pods.healthy)
    with pods.growth("decode", "fallback_prefills") as grown:
        check(pods, OMNI, zoo[OMNI], question(zoo[OMNI], 52))
    assert grown == [0]
    assert pods.metric("prefill", "quartet_group_restarts_total") >= 1


@pytest.mark.parametrize(("end", "reason"), [(psutil.Process.kill, "lost"), (psutil.Process.terminate, "draining")])
def test_a_stream_outlives_its_decode_pod(pods, zoo, end, reason):
    options = {"temperature": 1.2, "seed": 3, "frequency_penalty": 0.2, "max_tokens": 1500}
    parts = question(zoo[OMNI], 60)
    moves = pods.gateway_metric("moves_total", reason=reason)
    with ask(pods, OMNI, parts, stream=True, **options) as stream:
        chunks = [next(stream) for _ in range(20)]
        with pods.suspended("decode"):
            (address,) = (pod for pod in pods.pods("decode") if pods.pod_metric(pod, "quartet_requests_running"))
            end(pods.listener(address))
            eventually(lambda: reason == "lost" or not pods.healthy())
        chunks += stream
    assert pods.gateway_metric("moves_total", reason=reason) == moves + 1
    tokens = [token for chunk in chunks for token in chunk.choices[0].token_ids]
    assert tokens == ask(pods, OMNI, parts, **options).choices[0].token_ids


def test_a_seeded_run_of_faults_changes_no_answer(pods, zoo):
    rng = random.Random(3)
    faults = [(role, whole_pod) for role in Role for whole_pod in (False, True)]
    rng.shuffle(faults)

    def request(number):
        """Sends one seeded request. Returns a function that verifies its answer, or None if the client left."""
        request_rng = random.Random(number)
        kind = request_rng.choice(["text", "image", "sound", "both", "transcription"])
        length = request_rng.randrange(5, 200)
        image = picture(request_rng.randrange(40))
        samples = sound(request_rng.randrange(40), 0.5)
        if kind == "transcription":
            text = transcribe(pods, samples)
            return lambda: text == zoo["whisper"](samples) or pytest.fail(f"request {number}: {text!r}")
        media = {"text": [], "image": [image], "sound": [samples], "both": [image, samples]}[kind]
        model = OMNI if media else "llama"
        parts = [f"Story {number % 7}. " * request_rng.randrange(1, 60), *media]
        if number % 5 == 0:
            with leaving(pods, model, parts) as connection:
                if number % 4 == 0:
                    connection.getresponse().readline()
                else:
                    time.sleep(request_rng.random() ** 3)
            return None
        chunks = ask(pods, model, parts, max_tokens=length, stream=True)
        answer = [token for chunk in chunks for token in chunk.choices[0].token_ids]
        return lambda: assert_greedy(zoo[model], parts, answer, length)

    retries = pods.gateway_metric("retries_total")
    with ThreadPoolExecutor(12) as pool:
        results = []
        for wave, (role, whole_pod) in enumerate(faults):
            results += [pool.submit(request, number) for number in range(25 * wave, 25 * wave + 25)]
            results[-20].exception()  # the rest of the wave is then under way
            victim = rng.choice(eventually(lambda role=role: pods.ranks(role), seconds=240))
            (victim.parent() if whole_pod else victim).kill()
    checks = [result.result() for result in results if result.result()]
    for verify in checks:
        verify()
    assert len(results) == 200
    assert len(checks) >= 160
    print(f"{pods.gateway_metric('retries_total') - retries:.0f} attempts were made again")
    assert pods.gateway_metric("retries_total") > retries
