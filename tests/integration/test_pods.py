"""How workers behave as processes, on tiny checkpoints."""

import os
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch
import transformers

from quartet_server.contract.settings import REFUSED_EXIT_CODE, WorkerSettings
from quartet_server.wire import messages
from quartet_server.wire.client import WorkerClient
from quartet_server.wire.errors import ServingError
from tests.support.deployment import TOKEN, eventually, serve
from tests.support.engine import reference_logits, save_tiny
from tests.support.prompts import image_part, picture, user
from tests.support.vision import TEXT, save_idefics3, save_tokenizer

EXACT = {"dtype": "float32"}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    generic = save_tiny(root / "generic", transformers.AutoConfig.for_model("gpt_neox", **TEXT))
    return root, {"vision": save_idefics3(root / "vision"), "generic": (save_tokenizer(root / "generic"), generic)}


@pytest.fixture(scope="module")
def pods(checkpoints, tmp_path_factory):
    """The encoders are left out, and so run in prefill."""
    root, _ = checkpoints
    (root / "empty").mkdir()
    models = [
        {"name": "vision", "uri": f"file://{root}/vision", "kvCache": EXACT},
        {"name": "generic", "uri": f"file://{root}/generic", "kvCache": EXACT},
        {"name": "short", "uri": f"file://{root}/generic", "maxContext": 50},
        {"name": "small-pool", "uri": f"file://{root}/generic", "kvCache": {"size": "120Ki"}},
        {"name": "empty", "uri": f"file://{root}/empty"},
        {"name": "greedy-pool", "uri": f"file://{root}/generic", "kvCache": {"size": "5Gi"}},
    ]
    decode = {"replicas": 2, "maxBatchSize": 3, "resources": {"limits": {"memory": "4Gi"}}}
    with serve(tmp_path_factory.mktemp("pods"), {"models": models, "prefill": {"replicas": 1}, "decode": decode}) as d:
        yield d


def ask(deployment, model, content, **options):
    options = {"temperature": 0, "max_tokens": 8, "extra_body": {"return_token_ids": True}, **options}
    return deployment.client.chat.completions.create(model=model, messages=[user(content)], **options)


def running(deployment):
    return sorted(deployment.pod_metric(pod, "quartet_requests_running") for pod in deployment.pods("decode"))


@pytest.mark.parametrize("size", [(300, 200), (1, 1), (1093, 5), (40, 3)])
def test_a_tiled_image_gives_transformers_answer(pods, checkpoints, size):
    processor, model = checkpoints[1]["vision"]
    images = [picture(1, size), picture(2)]
    reply = ask(pods, "vision", [*map(image_part, images), {"type": "text", "text": "What is it?"}])
    text = "user:<image><image>What is it?<end_of_utterance>assistant:"
    inputs = processor(text=text, images=images, input_data_format="channels_last", return_tensors="pt")
    prompt, answer = inputs["input_ids"][0].tolist(), reply.choices[0].token_ids
    assert reply.prompt_token_ids == prompt
    assert answer == reference_logits(model, prompt, answer, pixel_values=inputs["pixel_values"]).argmax(-1).tolist()
    assert pods.metric("prefill", "quartet_encoded_items_total", stage="visual") >= 2


def test_the_generic_path_gives_transformers_answer_through_a_hand_off(pods, checkpoints):
    reply = ask(pods, "generic", "Hello there. " * 30)
    prompt, answer = reply.prompt_token_ids, reply.choices[0].token_ids
    assert answer == reference_logits(checkpoints[1]["generic"][1], prompt, answer).argmax(-1).tolist()
    assert pods.metric("decode", "quartet_prefill_tokens_total") == 0
    assert pods.metric("decode", "quartet_handoff_bytes_total", model="generic", direction="received") > 0


@pytest.mark.parametrize(("model", "context"), [("short", 50), ("small-pool", 320)])
def test_the_context_is_bounded_by_max_context_and_by_the_pool(pods, model, context):
    assert ask(pods, model, "Hi", max_tokens=4000).usage.total_tokens == context
    with pytest.raises(openai.BadRequestError, match=str(context)):
        ask(pods, model, "x" * context)


@pytest.mark.parametrize(
    ("model", "cause"), [("empty", "no config.json"), ("greedy-pool", "Raise decode.resources.limits.memory")]
)
def test_a_model_that_cannot_load_says_why_and_the_others_serve(pods, model, cause):
    with pytest.raises(openai.InternalServerError, match=cause):
        ask(pods, model, "Hi")
    assert ask(pods, "generic", "Hi").usage.completion_tokens == 8


def test_streams_spread_over_the_pods_and_wait_past_the_batch_size(pods):
    (prefill,) = pods.processes("quartet_server.worker.rank", "prefill")
    with ThreadPoolExecutor(8) as pool:
        prefill.suspend()  # so that every request stays where it is
        try:
            replies = [pool.submit(ask, pods, "generic", "Hi") for _ in range(8)]
            eventually(lambda: running(pods) == [3, 3] and pods.metric("decode", "quartet_requests_waiting") == 2)
        finally:
            prefill.resume()
    assert len({tuple(reply.result().choices[0].token_ids) for reply in replies}) == 1
    eventually(pods.idle)


@pytest.mark.parametrize("header", [{}, {"Authorization": "Bearer wrong"}])
@pytest.mark.parametrize("path", ["/report", *(kind.PATH for kind in messages.Request.__args__)])
def test_a_worker_refuses_callers_without_the_token(pods, path, header):
    request = urllib.request.Request(
        f"http://{pods.pods('decode')[0]}{path}", None if path == "/report" else b"x", header
    )
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(request)


async def test_prefill_refuses_a_prompt_that_is_meant_for_other_weights(pods):
    request = messages.Prefill(messages.Generation("generic", "another fingerprint", [1, 2], 4))
    async with WorkerClient(TOKEN) as client, client.call(pods.pods("prefill")[0], request) as replies:
        with pytest.raises(ServingError, match="other weights"):
            await replies.next(messages.KvChunk)


def test_only_the_ranks_have_loaded_torch(pods):
    def has_torch(*words):
        return {any("libtorch" in region.path for region in p.memory_maps()) for p in pods.processes(*words)}

    assert has_torch("quartet_server.worker.rank") == {True}
    assert has_torch("quartet_server.worker") == has_torch("quartet_server.gateway") == {False}


def test_a_pod_that_is_told_to_stop_finishes_its_stream(pods):
    with ask(pods, "generic", "Hi", max_tokens=3000, stream=True, stream_options={"include_usage": True}) as stream:
        next(stream)
        ranks = pods.processes("quartet_server.worker.rank", "decode")
        workers = [rank.parent() for rank in ranks]
        for rank, worker in zip(ranks, workers, strict=True):
            rank.suspend()
            worker.terminate()
        try:
            eventually(lambda: sum(worker.is_running() for worker in workers) == 1)  # the idle one has gone
        finally:
            for rank in filter(psutil.Process.is_running, ranks):
                rank.resume()
        assert list(stream)[-1].usage.completion_tokens == 3000
    eventually(lambda: not any(process.is_running() for process in ranks))


@pytest.fixture
def start_worker(tmp_path):
    processes = []

    def start(**changes):
        settings = {"role": "decode", "stages": {"decode": {}}, "device": "cpu", "models": [], **changes}
        (file := tmp_path / "settings.json").write_text(WorkerSettings(**settings).model_dump_json())
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command = [
                sys.executable,
                "-m",
                "quartet_server.worker",
                "--settings",
                file,
                "--fd",
                str(listener.fileno()),
            ]
            options = {"env": {**os.environ, "QUARTET_TOKEN": TOKEN}, "stderr": subprocess.PIPE, "text": True}
            processes.append(psutil.Popen(command, pass_fds=[listener.fileno()], **options))
        return processes[-1]

    yield start
    for process in processes:
        if process.poll() is None:
            process.kill()
            process.wait()


def last_words(process):
    return process.communicate(timeout=120)[1].splitlines()[-1], process.returncode


def test_a_worker_given_two_ranks_refuses_and_says_so(start_worker):
    line, code = last_words(start_worker(tensor_parallel=2))
    assert "2 ranks (dataParallel 1 x tensorParallel 2)" in line
    assert code == REFUSED_EXIT_CODE


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_cuda_worker_without_a_gpu_refuses_and_says_so(start_worker):
    line, code = last_words(start_worker(device="cuda"))
    assert "set device: cpu" in line
    assert code == REFUSED_EXIT_CODE


def test_a_pod_ends_when_its_rank_dies(start_worker):
    worker = start_worker()
    eventually(worker.children)[0].send_signal(signal.SIGKILL)
    assert last_words(worker) == ("The rank process was ended by signal 9.", 1)


def test_a_rank_ends_when_its_parent_is_killed(start_worker):
    worker = start_worker()
    rank = eventually(worker.children)[0]
    eventually(lambda: rank.num_threads() > 1)
    worker.kill()
    worker.communicate(timeout=120)  # the pipe closes only when the rank, which shares it, has ended too
    eventually(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE)
