"""How workers take requests, on tiny checkpoints."""

import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image

from quartet_server.wire import messages
from quartet_server.wire.client import WorkerClient
from quartet_server.wire.errors import ServingError
from quartet_server.wire.fetch import Fetch
from tests.support.chat import ask, check
from tests.support.deployment import TOKEN, eventually, serve
from tests.support.prompts import picture, sound
from tests.support.zoo import IDS


@pytest.fixture(scope="module")
def pods(zoo, tmp_path_factory):
    """One prefill pod and two decode pods. The encoders' roles are left out, and so run in prefill."""
    folder = tmp_path_factory.mktemp("pods")
    (folder / "empty").mkdir()
    models = [
        zoo.model("idefics3"),
        zoo.model("qwen2.5-vl", maxImagePixels=1024),
        zoo.model("qwen2-audio"),
        zoo.model("voxtral"),
        zoo.model("gpt_neox", name="generic"),
        zoo.model("gpt_neox", name="short", maxContext=50),
        zoo.model("gpt_neox", name="small-pool", kvCache={"size": "240Ki"}),
        zoo.model("gpt_neox", name="greedy-pool", kvCache={"size": "5Gi"}),
        {"name": "empty", "uri": f"file://{folder}/empty"},
    ]
    decode = {"replicas": 2, "maxBatchSize": 3, "maxWaiting": 4, "resources": {"limits": {"memory": "4Gi"}}}
    with serve(folder, {"models": models, "prefill": {"replicas": 1}, "decode": decode}) as deployment:
        yield deployment


def running_and_waiting(deployment):
    return [deployment.metric("decode", f"quartet_requests_{state}") for state in ("running", "waiting")]


def running_by_pod(deployment):
    return sorted(deployment.pod_metric(pod, "quartet_requests_running") for pod in deployment.pods("decode"))


@pytest.mark.parametrize("size", [(1, 1), (1093, 5), (40, 3)])
def test_an_odd_image_gives_transformers_answer(pods, zoo, size):
    check(pods, "idefics3", zoo["idefics3"], [picture(1, size), "What is it?"])


def test_an_image_is_shrunk_to_max_image_pixels(pods, zoo):
    shrunk = picture(1, (400, 100)).resize((64, 16), Image.Resampling.BICUBIC)
    expected = check(pods, "qwen2.5-vl", zoo["qwen2.5-vl"], [shrunk])
    assert ask(pods, "qwen2.5-vl", [picture(1, (400, 100))]).choices == ask(pods, "qwen2.5-vl", [shrunk]).choices
    assert expected.prompt_token_ids.count(IDS["<image>"]) == 16


@pytest.mark.parametrize(
    ("model", "part", "cause"),
    [("qwen2.5-vl", picture(1, (900, 1)), "over 200 times"), ("qwen2-audio", sound(1, 0.01), "too short")],
)
def test_media_that_a_family_cannot_take_is_a_400(pods, model, part, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(pods, model, [part])


def test_a_recording_of_more_than_one_window_is_heard_whole(pods, zoo):
    check(pods, "voxtral", zoo["voxtral"], [sound(1, 31), "What is it?"])
    rows = ask(pods, "qwen2-audio", [sound(1, 40)]).prompt_token_ids.count(IDS["<|AUDIO|>"])
    assert rows == pytest.approx(40 * 25, abs=1)


@pytest.mark.parametrize(("model", "context"), [("short", 50), ("small-pool", 320)])
def test_the_context_is_bounded_by_max_context_and_by_the_pool(pods, model, context):
    assert ask(pods, model, ["Hi"], max_tokens=4000).usage.total_tokens == context
    with pytest.raises(openai.BadRequestError, match=str(context)):
        ask(pods, model, ["x" * context])


@pytest.mark.parametrize(
    ("model", "cause"), [("empty", "no config.json"), ("greedy-pool", "Raise decode.resources.limits.memory")]
)
def test_a_model_that_cannot_load_says_why_and_the_others_serve(pods, model, cause):
    with pytest.raises(openai.InternalServerError, match=cause):
        ask(pods, model, ["Hi"])
    assert ask(pods, "generic", ["Hi"]).usage.completion_tokens == 8


def test_streams_spread_over_the_pods_wait_past_the_batch_size_and_are_refused_past_the_queue(pods):
    replies = []
    with ThreadPoolExecutor(14) as pool, pods.suspended("prefill"):  # so that every request stays where it is
        for count in range(1, 15):
            replies.append(pool.submit(ask, pods, "generic", ["Hi"]))
            wanted = [min(count, 6), max(count - 6, 0)]  # each of the two pods runs three, and queues four
            eventually(lambda wanted=wanted: running_and_waiting(pods) == wanted)
        assert running_by_pod(pods) == [3, 3]
        with pytest.raises(openai.RateLimitError, match="4 requests already wait") as refusal:
            ask(pods, "generic", ["Hi"])
        with pytest.raises(openai.BadRequestError, match="holds 4608"):
            ask(pods, "generic", ["x" * 5000])
    assert refusal.value.response.headers["retry-after"] == "2"
    assert len({tuple(reply.result().choices[0].token_ids) for reply in replies}) == 1
    eventually(pods.idle)


@pytest.mark.parametrize("header", [{}, {"Authorization": "Bearer wrong"}])
@pytest.mark.parametrize("path", ["/report", Fetch.PATH, *(kind.PATH for kind in messages.Request.__args__)])
def test_a_worker_refuses_callers_without_the_token(pods, path, header):
    body = None if path == "/report" else b"x"
    request = urllib.request.Request(f"http://{pods.pods('decode')[0]}{path}", body, header)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(request)


async def test_prefill_refuses_a_prompt_that_is_meant_for_other_weights(pods):
    request = messages.Prefill(messages.Generation("generic", "another fingerprint", [1, 2], 4))
    async with WorkerClient(TOKEN) as client, client.call(pods.pods("prefill")[0], request) as replies:
        with pytest.raises(ServingError, match="other weights"):
            await replies.next(messages.KvChunk)


def test_only_the_ranks_have_loaded_torch(pods):
    def has_torch(*words):
        """Returns the set of answers over the processes whose command lines have these words."""
        processes = pods.processes(*words)
        return {any("libtorch" in region.path for region in process.memory_maps()) for process in processes}

    assert has_torch("quartet_server.rank") == {True}
    assert has_torch("quartet_server.worker") == {False}
    assert has_torch("quartet_server.gateway") == {False}
