"""CUDA graphs: of every kind of model, and their memory, their streams and their failures."""

import gc

import pytest
import torch
import transformers

from quartet_server.kernels.graphs import Graphs
from tests.support.engine import Engine, generation, largest_error, load_decoder, random_prompt
from tests.support.families import save_family
from tests.support.paths import POOL_TOKENS, TOLERANCE, error_of
from tests.support.shrinking import save_shrunk

KINDS = {
    "experts": "qwen3_moe",
    "sinks and windows": "gpt_oss",
    "latent attention": "deepseek_v3",
    "recurrent state": "qwen3_5_text",
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_generic_path_is_replayed_and_equals_transformers(tmp_path, make_backend, kind):
    model = save_shrunk(tmp_path, transformers.AutoConfig.for_model(KINDS[kind]))
    backend = make_backend()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert (
            largest_error(load_decoder(tmp_path, backend), model, lengths=(1, 62, 130), tokens=POOL_TOKENS) < TOLERANCE
        )
    assert backend.graphs.problem is None
    assert backend.graphs.replays


def test_experts_in_bfloat16_are_replayed_as_they_run_eagerly(tmp_path, make_backend):
    save_shrunk(tmp_path, transformers.AutoConfig.for_model("qwen3_moe"))
    backend = make_backend(torch.bfloat16)
    engine = Engine(load_decoder(tmp_path, backend), kv_dtype=torch.bfloat16, cached_pages=0)
    for request_id in range(2):  # the first request's one step of decoding is the pass that runs before a capture
        engine.start(request_id, generation(random_prompt(20), 2))
        engine.run()
    assert backend.graphs.replays == 1
    assert torch.equal(engine.logits[1][1], engine.logits[0][1])


def test_after_a_warm_up_no_step_records_a_graph(tmp_path, make_backend, monkeypatch):
    model = save_family(tmp_path, "llama")
    backend = make_backend()
    engine = Engine(load_decoder(tmp_path, backend), max_running=20)
    with torch.inference_mode():
        while engine.generator.warm_up():
            pass
    monkeypatch.setattr(backend.graphs, "record", lambda _: 1 / 0)
    for request_id in range(20):
        engine.start(request_id, generation(random_prompt(40 + request_id), 2 + request_id))
    engine.run()
    assert error_of(engine, 19, model, random_prompt(59)) < TOLERANCE
    assert backend.graphs.problem is None


def test_graphs_give_back_their_memory_and_are_recorded_again(tmp_path, gpu, make_backend):
    model = save_family(tmp_path, "llama")
    backend = make_backend()
    decoder = load_decoder(tmp_path, backend)
    for _ in range(2):
        assert largest_error(decoder, model) < TOLERANCE
        torch.cuda.empty_cache()
        reserved_with_graphs = torch.cuda.memory_reserved()
        assert backend.graphs.nbytes > 0

        backend.graphs.drop()
        gc.collect()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() < reserved_with_graphs


def test_releasing_one_owner_frees_nothing_under_anothers_graphs(gpu):
    weight = torch.randn(64, 65_536, device=gpu).half()  # so deep a product is split, and needs cuBLAS's workspace
    rows = torch.randn(2, 65_536, device=gpu).half() / 256
    first, second = Graphs(gpu), Graphs(gpu)
    for owner in (first, second):
        expected = owner.run("product", lambda fixed: fixed @ weight.T, rows)
    first.drop()
    gc.collect()
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(8 << 20, dtype=torch.uint8, device=gpu) for _ in range(32)]
    assert torch.equal(second.run("product", None, rows), expected)
    assert not any(tensor.any() for tensor in bystanders)


def test_after_a_failed_capture_the_thread_and_the_next_capture_are_sound(gpu):
    graphs = Graphs(gpu)
    ones = torch.ones(2, device=gpu)
    stream = torch.cuda.current_stream()
    assert graphs.run("waits", lambda fixed: fixed * fixed.sum().item(), ones).tolist() == [2, 2]
    assert "could not be captured" in graphs.problem
    assert torch.cuda.current_stream() == stream
    graphs.drop()
    assert [graphs.run("negates", torch.neg, count * ones).tolist() for count in (1, 2)] == [[-1, -1], [-2, -2]]
    assert graphs.replays == 1

    torch.empty(1 << 30, dtype=torch.uint8, device=gpu)
    reserved = torch.cuda.memory_reserved(gpu)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved(gpu) <= reserved - (1 << 30)
