"""LoRA adapters in the engine, against peft."""

import json

import pytest
import safetensors.torch
import torch
import transformers

from quartet_server.kernels.adapters import AdaptedRows, UnknownRowsError
from quartet_server.kernels.backend import Projection
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.native import NativeBackend
from quartet_server.models.errors import LoadError
from tests.support.engine import Engine, generation, load_decoder, random_prompt, save_tiny, tiny_config, torch_backend
from tests.support.handoffs import hand_off
from tests.support.lora import load_lora, read_for, save_lora, worst_error_in_one_batch
from tests.support.paths import POOL_TOKENS, TOLERANCE, error_of, native_backend
from tests.support.quantizing import save_quantized
from tests.support.shrinking import save_shrunk
from tests.support.thread_ranks import sharded_engine

OPTIONS = [
    {},
    {"r": 17, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "up_proj"], "dtype": torch.bfloat16},
    {"rank_pattern": {"k_proj": 1, r"1\.mlp\..*": 9}, "alpha_pattern": {"layers.0.self_attn.o_proj": 2.5}},
    {"target_modules": ["lm_head", "down_proj"], "layers_to_transform": None, "dtype": torch.float16},
]
GENERIC = {
    "gpt2": "all-linear",
    "phi3": "all-linear",
    "gemma3_text": ["q_proj", "k_proj", "o_proj", "gate_proj", "lm_head"],
    "qwen3_moe": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "qwen3_5_text": "all-linear",
    "lfm2": "all-linear",
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Gives the base's folder and model, and each adapter's."""
    root = tmp_path_factory.mktemp("llama")
    model = save_tiny(root / "base", tiny_config("llama", attention_bias=True))
    adapted = {root / str(seed): save_lora(root / str(seed), model, seed, **each) for seed, each in enumerate(OPTIONS)}
    return root / "base", model, adapted


@pytest.mark.parametrize("build", ["torch", *library.available()])
def test_adapters_and_the_base_in_one_batch_each_equal_peft(llama, build):
    base, model, adapted = llama
    backend = torch_backend(page_size=16) if build == "torch" else NativeBackend(build)
    engine = Engine(load_decoder(base, backend))
    assert worst_error_in_one_batch(engine, base, model, adapted) < TOLERANCE


def test_two_ranks_each_hold_a_shard_and_equal_peft(llama):
    base, model, adapted = llama
    with sharded_engine(base, native_backend) as engine:
        assert worst_error_in_one_batch(engine, base, model, adapted) < TOLERANCE


@pytest.mark.parametrize("name", GENERIC)
@pytest.mark.parametrize("layout", ["native", "torch", pytest.param("two ranks", marks=pytest.mark.long)])
def test_the_generic_path_equals_peft(tmp_path, name, layout):
    base = tmp_path / "base"
    model = save_shrunk(base, transformers.AutoConfig.for_model(name))
    folders = [tmp_path / "first", tmp_path / "second"]
    adapted = {each: save_lora(each, model, seed, target_modules=GENERIC[name]) for seed, each in enumerate(folders)}
    if layout == "two ranks":
        if name == "gpt2":
            pytest.skip("it has no plan for sharding")
        with sharded_engine(base, native_backend, tokens=POOL_TOKENS) as engine:
            assert worst_error_in_one_batch(engine, base, model, adapted) < TOLERANCE
    else:
        backend = native_backend() if layout == "native" else torch_backend(page_size=16, step_tokens=50)
        engine = Engine(load_decoder(base, backend), POOL_TOKENS)
        assert worst_error_in_one_batch(engine, base, model, adapted) < TOLERANCE


def test_a_quantised_base_takes_an_adapter(llama, tmp_path):
    model = save_quantized(llama[0], tmp_path / "base", "fp8 in blocks")
    adapted = {tmp_path / "lora": save_lora(tmp_path / "lora", model)}
    engine = Engine(load_decoder(tmp_path / "base", native_backend()))
    assert worst_error_in_one_batch(engine, tmp_path / "base", model, adapted) < TOLERANCE


def test_a_prefix_and_a_hand_off_serve_only_their_own_adapter(llama):
    base, model, adapted = llama
    decoder = load_decoder(base, native_backend())
    prefill, decode = Engine(decoder), Engine(decoder)
    prompt = random_prompt(150)
    references = {"": model}
    for folder in list(adapted)[:2]:
        load_lora(decode, base, folder)
        references[load_lora(prefill, base, folder)] = adapted[folder]
    for request_id, adapter in enumerate([*references, *references]):
        hand_off(prefill, decode, request_id, generation(prompt, adapter=adapter))
        assert error_of(decode, request_id, references[adapter], prompt) < TOLERANCE
        assert bool(decode.events[request_id][0].cached) == (request_id >= len(references))


def test_no_logit_depends_on_the_other_rows_adapters(llama):
    base, _, adapted = llama
    engine = Engine(load_decoder(base, NativeBackend(library.best())), cached_pages=0)
    adapters = [load_lora(engine, base, folder) for folder in adapted]
    engine.start(0, generation(random_prompt(41), adapter=adapters[0]))
    engine.run()
    for request_id, adapter in enumerate([*adapters[::-1], *adapters[:1] * 4], 1):
        engine.start(request_id, generation(random_prompt(41), adapter=adapter))
    engine.run()
    assert torch.equal(torch.stack(engine.logits[0]), torch.stack(engine.logits[len(adapters)]))


def test_a_request_for_an_adapter_that_is_not_loaded_fails_alone(llama):
    engine = Engine(load_decoder(llama[0], native_backend()))
    engine.start(0, generation([3, 4], adapter="unknown"))
    engine.start(1, generation([3, 4]))
    engine.run()
    assert engine.failure(0).status == 503
    assert engine.answer(1)


@pytest.mark.parametrize("make_backend", [torch_backend, native_backend])
def test_rows_whose_sequences_are_unknown_are_never_answered_without_their_adapter(llama, make_backend):
    base, _, adapted = llama
    backend = make_backend()
    matrix = backend.matrix(Projection(torch.ones(48, 48)).as_layer("layers.0.self_attn.q_proj"))
    adapter = backend.adapters.pack(read_for(base, next(iter(adapted))).terms)
    with pytest.raises(UnknownRowsError), backend.adapters.using(AdaptedRows([adapter], [2])):
        matrix(torch.ones(3, 48, device=backend.device))


def changed_copy(source, folder, options=(), change=lambda tensors: None):
    folder.mkdir(exist_ok=True)
    config = json.loads((source / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | dict(options)))
    tensors = safetensors.torch.load_file(source / "adapter_model.safetensors")
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 1]]},
        {"an_option_of_a_later_peft": 1},
        {"peft_type": "IA3"},
        {"lora_alpha": "16"},
        {"alpha_pattern": {"(": 1}},
        {"rank_pattern": [1]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_is_not_followed_is_refused_by_name(llama, tmp_path, options):
    base, _, adapted = llama
    with pytest.raises(LoadError, match=next(iter(options))):
        read_for(base, changed_copy(next(iter(adapted)), tmp_path, options))


QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.update({"vision_tower.q_proj.lora_A.weight": torch.ones(1)}), "1 of its 29.*vision"),
        (lambda tensors: tensors.update({f"{QUERY}.lora_magnitude_vector": torch.ones(1)}), "magnitude"),
        (lambda tensors: tensors.pop(f"{QUERY}.lora_B.weight"), "no lora_B"),
        (lambda tensors: tensors.update({f"{QUERY}.lora_A.weight": torch.ones(4, 64)}), r"\(4, 64\).*\(4, 48\)"),
        (lambda tensors: tensors[f"{QUERY}.lora_A.weight"].fill_(torch.nan), "finite"),
        (dict.clear, "no tensor"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_with_the_cause(llama, tmp_path, change, cause):
    base, _, adapted = llama
    with pytest.raises(LoadError, match=cause):
        read_for(base, changed_copy(next(iter(adapted)), tmp_path, change=change))


def test_the_fingerprint_follows_what_changes_an_answer(llama, tmp_path):
    base, _, adapted = llama
    source = next(iter(adapted))

    def fingerprint(*arguments):
        return read_for(base, changed_copy(source, tmp_path, *arguments)).fingerprint

    assert fingerprint() == fingerprint({"base_model_name_or_path": "elsewhere"})
    assert fingerprint() != fingerprint({"lora_alpha": 9})
    assert fingerprint() != fingerprint({}, lambda tensors: tensors[f"{QUERY}.lora_B.weight"][-1, -1].add_(1))
