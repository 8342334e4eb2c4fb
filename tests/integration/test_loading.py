"""Loads that pause nobody, and models that take turns in one pod's room, in real processes."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.chat import ask, check
from tests.support.deployment import eventually, serve

pytestmark = pytest.mark.long

LIMITED = {"resources": {"limits": {"memory": "4Gi"}}}
LAYOUTS = {
    "one pod of two ranks": {"decode": LIMITED | {"tensorParallel": 2}},
    "split": {"prefill": LIMITED, "decode": LIMITED},
}
STREAM_TOKENS = 600


@pytest.fixture(scope="module", params=LAYOUTS)
def pods(request, zoo, tmp_path_factory):
    """The pools of "first" and "second" do not fit together. That of "small" fits beside either."""
    folder = tmp_path_factory.mktemp("loading")
    environment = {
        "PYTHONPATH": str(Path(__file__).parents[1] / "support/gated_rank"),
        "GATED_RANK_FOLDER": str(folder),
    }
    models = [
        zoo.model("llama", name="first", kvCache={"size": "2Gi"}),
        zoo.model("qwen2", name="second", kvCache={"size": "2Gi"}),
        zoo.model("qwen3", name="small", kvCache={"size": "8Mi"}),
    ]
    spec = {"models": models, "memory": {"minResidency": "1s"}} | LAYOUTS[request.param]
    with serve(folder, spec, environment) as deployment:
        deployment.folder = folder
        yield deployment


def states(pods):
    return {model.id: model.state for model in pods.client.models.list()}


def test_a_model_gets_its_pool_and_answers_while_another_loads(pods, zoo):
    ask(pods, "small", ["Hi"])
    eventually(lambda: pods.order("decode", "release", "small")["done"])
    last_rank = len(pods.ranks("decode")) - 1
    (pods.folder / "hold").write_text(f"--rank={last_rank}")
    with ThreadPoolExecutor(1) as pool:
        try:
            pods.order("decode", "evict", "first")
            waiting = pool.submit(check, pods, "first", zoo["llama"], ["Hi"])
            eventually((pods.folder / "held").exists)
            check(pods, "small", zoo["qwen3"], ["Hi"])
            assert not waiting.done()
        finally:
            (pods.folder / "hold").unlink()
        waiting.result()
    assert pods.metric("decode", "quartet_group_restarts_total") == 0


def test_a_long_stream_is_paused_for_a_second_model_and_goes_on_with_the_same_tokens(pods, zoo):
    (pods.folder / "slow").touch()
    moves_before = pods.gateway_metric("moves_total", model="first")
    with ask(pods, "first", ["Hi"], stream=True, max_tokens=STREAM_TOKENS, extra_body={"ignore_eos": True}) as stream:
        tokens = list(next(stream).choices[0].token_ids)
        try:
            with ThreadPoolExecutor(1) as pool:
                second = pool.submit(check, pods, "second", zoo["qwen2"], ["Hi"], max_tokens=2)
                eventually(lambda: states(pods)["first"] == states(pods)["second"] == "reloading")
                second.result()
            generated = pods.metric("decode", "quartet_generated_tokens_total", model="first")
        finally:
            (pods.folder / "slow").unlink()
        tokens += [token for chunk in stream for token in chunk.choices[0].token_ids]
    assert 0 < generated < STREAM_TOKENS
    assert pods.gateway_metric("moves_total", model="first") > moves_before
    assert len(tokens) == STREAM_TOKENS
    _, logits = zoo["llama"].logits(["Hi"], tokens)
    assert tokens == logits.argmax(-1).tolist()
