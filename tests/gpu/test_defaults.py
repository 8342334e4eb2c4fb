"""One pod with one model and no setting, as most users begin."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from tests.support.chat import ask
from tests.support.deployment import eventually, serve
from tests.support.engine import save_tiny
from tests.support.zoo import TEXT, make_template, save_tokenizer


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, device):
    """The model's weights are tiny, and a full batch of its contexts would take more than any GPU has."""
    if device.type != "cuda":
        pytest.skip("only a GPU has these defaults")
    folder = tmp_path_factory.mktemp("hollow")
    shape = {"num_hidden_layers": 4, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 65_536}
    save_tiny(folder, transformers.LlamaConfig(**TEXT | shape))
    save_tokenizer(folder, make_template())
    spec = {"device": "cuda", "models": [{"name": "hollow", "uri": f"file://{folder}"}]}
    with serve(tmp_path_factory.mktemp("defaults"), spec) as deployment:
        yield deployment


def test_the_pool_fills_the_gpu_before_any_request(deployment):
    (pod,) = deployment.status()["pods"]
    host, gpu = pod["report"]["devices"]
    assert 0.8 < gpu["used_bytes"] / gpu["budget_bytes"] < 0.92
    assert pod["report"]["models"]["hollow"]["pool_bytes"] > 0.75 * gpu["budget_bytes"]
    assert host["used_bytes"] > 0


def test_256_streams_run_at_once_and_get_their_tokens_several_at_a_time(deployment):
    def read():
        return list(ask(deployment, "hollow", ["Hi"], n=128, max_tokens=1000, stream=True))

    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(read) for _ in range(2)]
        eventually(lambda: deployment.metric("decode", "quartet_requests_running") > 200)  # the first may have ended
    chunks = [chunk for reply in replies for chunk in reply.result()]
    assert sum(len(chunk.choices[0].token_ids) for chunk in chunks) == 256 * 1000
    assert len(chunks) < 256 * 1000 / 2
    assert deployment.metric("decode", "quartet_eager_steps_total") == 0
