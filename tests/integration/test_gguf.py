"""A GGUF file on the hub, and int4, through `quartet check` and through separate pods."""

import pytest
import torch

from tests.integration.test_check_command import run_check
from tests.support.chat import ask
from tests.support.deployment import serve
from tests.support.engine import reference_logits
from tests.support.gguf_files import save_gguf
from tests.support.mirror import Mirror
from tests.support.paths import TOLERANCE

pytestmark = pytest.mark.long

NAME = "org/tiny/model-Q4_K_M.gguf"


@pytest.fixture
def published(tmp_path):
    file = tmp_path / "model-Q4_K_M.gguf"
    model = save_gguf(file, "llama", {"attn_v|ffn_down": "Q6_K", "": "Q4_K"}, num_hidden_layers=10)
    with Mirror().running() as mirror:
        mirror.publish("org/tiny", **{file.name: file.read_bytes(), "model-F16.gguf": b"another"})
        yield mirror, file, model


def test_pods_with_one_rank_and_two_fetch_one_file_and_give_transformers_logprobs(published, tmp_path):
    mirror, file, model = published
    spec = {"models": [{"uri": f"hf://{NAME}", "kvCache": {"dtype": "float32"}}], "hub": {"endpoint": mirror.url}}
    spec |= {"prefill": {"tensorParallel": 2}, "decode": {}}
    with serve(tmp_path, spec, {"HF_HUB_CACHE": str(tmp_path / "cache")}) as pods:
        reply = ask(pods, NAME, ["A question, with 12 abs in it."], logprobs=True)
    (choice,) = reply.choices
    expected = reference_logits(model, reply.prompt_token_ids, choice.token_ids).log_softmax(-1).max(-1)
    assert choice.token_ids == expected.indices.tolist()
    logprobs = torch.tensor([token.logprob for token in choice.logprobs.content])
    assert (logprobs - expected.values[: len(logprobs)]).abs().max() < TOLERANCE
    assert set(mirror.bytes_sent()) == {file.name}


def test_check_reads_only_the_header_and_takes_a_local_file(published, tmp_path):
    mirror, file, _ = published
    remote = run_check(mirror, tmp_path / "cache", NAME)
    assert remote.returncode == 0, remote.stdout + remote.stderr
    assert mirror.bytes_sent()[file.name] < file.stat().st_size
    local = run_check(mirror, tmp_path / "cache", str(file))
    assert local.stdout.replace(str(file), NAME) == remote.stdout


def test_check_sizes_a_model_for_int4(published, tmp_path):
    mirror, *_ = published
    save_gguf(tmp_path / "floats.gguf", "llama", "F16", hidden_size=1024, num_hidden_layers=8)
    mebibytes = []
    for options in ([], ["--quantization", "int4"]):
        lines = run_check(mirror, tmp_path, str(tmp_path / "floats.gguf"), *options).stdout.splitlines()
        row = next(line for line in lines if line.startswith("decode")).split()
        mebibytes.append(float(row[row.index("MiB") - 1]))
    assert mebibytes[1] / mebibytes[0] == pytest.approx(4.75 / 16, rel=0.1)
