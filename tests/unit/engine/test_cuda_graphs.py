"""Decoding through graphs and overlapped steps, on every kind of model, with the CPU standing in for the GPU."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.engine.cuda_graphs import GraphShape, graph_shapes
from quartet_server.engine.kvcache.memory import KvCache
from tests.support.engine import Engine, generation, load_decoder, random_prompt, save_tiny, tiny_config
from tests.support.families import check_whisper, check_whisper_alignment
from tests.support.graphs import StandInBackend
from tests.support.paths import POOL_TOKENS, TOLERANCE, error_of
from tests.support.shrinking import save_shrunk
from tests.support.thread_ranks import sharded_engine

QUICK = ["llama", "gpt_oss", "deepseek_v3", "qwen3_5_text"]
OTHERS = ["gpt2", "qwen3_moe", "llama4_text", "gemma3_text", "gemma4_text", "nemotron_h", "jamba", "mamba2", "lfm2"]
CHANGES = {"lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}}
PROMPTS = [random_prompt(length) for length in (1, 62, 130)]


def save(folder, model_type):
    return save_shrunk(folder, transformers.AutoConfig.for_model(model_type, **CHANGES.get(model_type, {})))


def largest_error(engine, model):
    """Three rows are padded to four, a page fills, and the answers end at different steps."""
    for request_id, prompt in enumerate(PROMPTS):
        engine.start(request_id, generation(prompt, 5 + request_id))
    engine.run()
    return max(error_of(engine, request_id, model, prompt) for request_id, prompt in enumerate(PROMPTS))


@given(st.integers(1, 300), st.integers(1, 3000), st.data())
def test_a_warm_up_records_the_shape_of_every_step_within_its_bounds(most_rows, most_pages, data):
    rows = data.draw(st.integers(1, most_rows))
    pages = data.draw(st.integers(1, most_pages))
    shape = GraphShape.holding(rows, pages)
    assert shape in graph_shapes(most_rows, most_pages)
    assert rows <= shape.rows < rows + 32
    assert pages <= shape.table_width


@pytest.mark.parametrize("model_type", [*QUICK, *(pytest.param(name, marks=pytest.mark.long) for name in OTHERS)])
def test_logits_equal_transformers_through_graphs_that_wait_for_nothing(tmp_path, model_type):
    model = save(tmp_path, model_type)
    backend = StandInBackend()
    engine = Engine(load_decoder(tmp_path, backend), POOL_TOKENS)
    assert largest_error(engine, model) < TOLERANCE
    assert backend.graphs.problem is None
    assert backend.graphs.replays >= 3
    assert engine.overlapped_passes >= 3


@pytest.mark.parametrize("model_type", ["llama", pytest.param("qwen3_5_moe_text", marks=pytest.mark.long)])
def test_two_ranks_replay_their_graphs_in_step_and_share_the_sampled_ids(tmp_path, model_type):
    model = save(tmp_path, model_type)
    with sharded_engine(tmp_path, StandInBackend, tokens=POOL_TOKENS) as engine:
        assert largest_error(engine, model) < TOLERANCE
        assert engine.overlapped_passes >= 3
        assert all(decoder.backend.graphs.replays >= 2 for decoder in engine.decoders)


def test_a_capture_that_fails_on_one_rank_has_all_ranks_run_eagerly(tmp_path):
    model = save(tmp_path, "llama")
    with sharded_engine(tmp_path, StandInBackend) as engine:
        leader, follower = (decoder.backend.graphs for decoder in engine.decoders)
        follower.record = lambda _: 1 / 0
        assert largest_error(engine, model) < TOLERANCE
    assert "division by zero" in leader.problem
    assert leader.replays == 0
    assert leader.eager_runs > 0


def test_whisper_equals_transformers_through_graphs(tmp_path):
    backend = StandInBackend()
    check_whisper(tmp_path, backend)
    assert backend.graphs.replays


def test_whispers_tokens_are_timed_after_decoding_through_graphs(tmp_path):
    backend = StandInBackend()
    check_whisper_alignment(tmp_path, backend)
    assert backend.graphs.replays


@pytest.mark.parametrize("kind", ["dynamic rope", pytest.param("sparse attention", marks=pytest.mark.long)])
def test_a_model_that_cannot_be_recorded_runs_eagerly_and_is_logged_and_counted(tmp_path, caplog, kind):
    rope = {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 2.0}
    if kind == "dynamic rope":
        model = save_tiny(tmp_path, tiny_config("llama", rope_parameters=rope))
    else:
        model = save(tmp_path, "deepseek_v32")
    backend = StandInBackend()
    assert largest_error(Engine(load_decoder(tmp_path, backend), POOL_TOKENS), model) < TOLERANCE
    assert backend.graphs.recordings == 0
    assert backend.graphs.eager_runs >= 3
    assert caplog.text.count("runs without CUDA graphs") == 1


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_a_warm_up_beside_a_request_changes_no_answer_and_leaves_nothing_to_record(tmp_path, model_type):
    model = save(tmp_path, model_type)
    backend = StandInBackend()
    decoder = load_decoder(tmp_path, backend)
    decoder.context = 1100
    engine = Engine(decoder, POOL_TOKENS, max_running=4)
    engine.start(9, generation(PROMPTS[1], 12))
    with torch.inference_mode():
        while engine.generator.warm_up():
            engine.step()
    assert backend.graphs.recordings == 3 * 2  # 1, 2 and 4 rows, each for up to 1,024 tokens and for more
    assert largest_error(engine, model) < TOLERANCE
    assert error_of(engine, 9, model, PROMPTS[1]) < TOLERANCE
    assert backend.graphs.recordings == 3 * 2


def test_a_state_that_a_graph_fails_to_store_is_noticed(tmp_path, monkeypatch):
    model = save(tmp_path, "lfm2")
    monkeypatch.setattr(KvCache, "write_states", lambda *_: None)
    assert largest_error(Engine(load_decoder(tmp_path, StandInBackend()), POOL_TOKENS), model) > 10 * TOLERANCE
