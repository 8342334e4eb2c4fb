"""KV between real pods, over both transports: where its bytes go, and what a stalled or lost pod does to them."""

import json
import os
import random
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import transformers

from quartet_server.wire.fetch import Fetch
from quartet_server.worker.offers import LEAST_OFFERED_BYTES
from tests.support.chat import check, question
from tests.support.deployment import TOKEN, eventually, serve
from tests.support.engine import reference_answer, save_tiny
from tests.support.prompts import picture
from tests.support.zoo import TEXT, save_tokenizer

pytestmark = pytest.mark.long

TOKEN_BYTES = 2 * 4 * 8 * 128 * 4
PROMPT_TOKENS = 256
POOL_PROMPTS = 8
"""How many prompts prefill's pool holds."""


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model with next to no weights and 32 KiB of KV for each token: its folder, and transformers' own."""
    folder = tmp_path_factory.mktemp("wide")
    shape = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    model = save_tiny(folder, transformers.LlamaConfig(**TEXT | shape | {"hidden_size": 8, "intermediate_size": 8}))
    save_tokenizer(folder)
    return folder, model


@pytest.fixture(scope="module", params=["tcp", "nixl"])
def pods(request, zoo, wide, tmp_path_factory):
    kv_cache = {"dtype": "float32", "size": POOL_PROMPTS * (PROMPT_TOKENS + 64) * TOKEN_BYTES, "prefixSize": 0}
    models = [
        {"name": "wide", "uri": f"file://{wide[0]}", "kvCache": kv_cache},
        zoo.model("wide llava") | {"name": "llava"},
    ]
    roles = {"visual": {}, "prefill": {"tensorParallel": 2}, "decode": {}}
    with serve(tmp_path_factory.mktemp("pods"), {"models": models, "kvTransport": request.param, **roles}) as pods:
        pods.transport = request.param
        yield pods


def prompt_of(seed):
    return random.Random(seed).choices(range(256), k=PROMPT_TOKENS)


def complete(pods, seed):
    options = {"temperature": 0, "max_tokens": 3, "extra_body": {"return_token_ids": True}}
    return pods.client.completions.create(model="wide", prompt=prompt_of(seed), **options).choices[0].token_ids


def bytes_read(process):
    """Counts what a process has read from its sockets through the event loop, among much else."""
    return process.io_counters().read_chars


def worker_of(pods, role):
    (address,) = pods.pods(role)
    return pods.listener(address)


def test_kv_passes_no_worker_and_gives_transformers_answer(pods, wide):
    complete(pods, 0)
    workers = [worker_of(pods, role) for role in ("prefill", "decode")]
    before = sum(map(bytes_read, workers))
    with pods.growth("decode", "handoff_bytes", "prefill_tokens", model="wide") as grown:
        assert complete(pods, 1) == reference_answer(wide[1], prompt_of(1), 3)
        assert sum(map(bytes_read, workers)) - before < PROMPT_TOKENS * TOKEN_BYTES / 4
    assert grown == [PROMPT_TOKENS * TOKEN_BYTES, 0]
    assert not any("NIXL" in note for pod in pods.status()["pods"] for note in pod["report"]["models"]["wide"]["notes"])

    def has_nixl(role):
        return any("libnixl" in region.path for region in pods.ranks(role)[0].memory_maps())

    assert has_nixl("prefill") == has_nixl("decode") == (pods.transport == "nixl")
    assert not has_nixl("visual")


def test_a_large_embedding_passes_no_worker_on_the_side_that_takes_it(pods, zoo):
    check(pods, "llava", zoo["wide llava"], question(zoo["wide llava"]))
    worker = worker_of(pods, "prefill")
    cached_before = pods.metric("visual", "quartet_embedding_cache_bytes")
    before = bytes_read(worker)
    check(pods, "llava", zoo["wide llava"], [picture(7), "Why?"])
    read = bytes_read(worker) - before
    size = eventually(lambda: pods.metric("visual", "quartet_embedding_cache_bytes") - cached_before)
    assert size > LEAST_OFFERED_BYTES
    assert read < size / 2


def test_64_long_prompts_for_a_stalled_decode_pod_wait_in_prefills_pool_and_nothing_grows(pods, wide):
    def memory():
        processes = [worker_of(pods, role) for role in ("prefill", "decode")] + pods.ranks("prefill")
        return sum(process.memory_info().rss for process in processes)

    with ThreadPoolExecutor(64) as pool:
        list(pool.map(lambda seed: complete(pods, seed), range(POOL_PROMPTS)))
        before = memory()
        with pods.suspended("prefill"):  # so that decode has asked for its first prompts before it stalls
            answers = [pool.submit(complete, pods, seed) for seed in range(64)]
            eventually(lambda: pods.metric("prefill", "quartet_requests_waiting") >= POOL_PROMPTS // 2)
            (decode_rank,) = pods.ranks("decode")
            decode_rank.suspend()
        try:
            eventually(
                lambda: (
                    pods.metric("prefill", "quartet_kv_pages_used")
                    and not pods.metric("prefill", "quartet_requests_waiting")
                )
            )
            assert not all(answer.done() for answer in answers)
            assert memory() - before < 2 * POOL_PROMPTS * PROMPT_TOKENS * TOKEN_BYTES
        finally:
            decode_rank.resume()
    for seed in (0, 31, 63):
        assert answers[seed].result() == reference_answer(wide[1], prompt_of(seed), 3)
    eventually(pods.idle)


def test_a_hand_off_whose_sender_dies_is_made_again(pods, wide):
    with ThreadPoolExecutor(1) as pool:
        with pods.suspended("prefill"):
            answer = pool.submit(complete, pods, 100)
            eventually(lambda: pods.metric("prefill", "quartet_requests_waiting"))
            (decode_rank,) = pods.ranks("decode")
            decode_rank.suspend()
        try:
            eventually(lambda: pods.metric("prefill", "quartet_kv_pages_used"))
            pods.ranks("prefill", "--rank=1")[0].kill()
        finally:
            decode_rank.resume()
    assert answer.result() == reference_answer(wide[1], prompt_of(100), 3)
    eventually(lambda: pods.metric("prefill", "quartet_group_restarts_total") and pods.healthy(), seconds=240)
    assert complete(pods, 101) == reference_answer(wide[1], prompt_of(101), 3)
    eventually(pods.idle)


@pytest.mark.parametrize(
    ("body", "status"),
    [(msgspec.msgpack.encode(Fetch("guessed")), 404), (b"\xc1", 400), (bytes(5000), 413)],
    ids=["unknown", "damaged", "large"],
)
def test_a_bad_fetch_is_refused(pods, body, status):
    request = urllib.request.Request(
        f"http://{pods.pods('prefill')[0]}{Fetch.PATH}", body, {"Authorization": f"Bearer {TOKEN}"}
    )
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(request)
    assert refusal.value.code == status


def test_a_transport_that_cannot_start_is_the_reason_for_which_the_pods_refuse_to(zoo, tmp_path):
    spec = {"device": "cpu", "kvTransport": "nixl", "models": [zoo.model("llama")], "prefill": {}, "decode": {}}
    resource = {"apiVersion": "quartet.dev/v1alpha1", "kind": "ModelDeployment", "metadata": {"name": "test"}}
    manifest = tmp_path / "deployment.yaml"
    manifest.write_text(json.dumps({**resource, "spec": spec}))
    command = [sys.executable, "-m", "quartet_operator.cli", "serve", "-f", manifest, "--port", "0"]
    run = subprocess.run(command, env=os.environ | {"UCX_NET_DEVICES": "absent0"}, capture_output=True, text=True)
    assert run.returncode
    assert "kvTransport is nixl, but NIXL cannot start" in run.stderr
    assert "refused to start" in run.stderr
