"""Experts and every kind of cache, on the generic path, against transformers."""

import pytest
import safetensors.torch
import torch
import transformers

from quartet_server.contract.settings import FolderSource, WorkerModel, WorkerSettings
from quartet_server.kernels.backend import KvShape
from quartet_server.kernels.cpu.native import NativeBackend
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.generic import paged
from quartet_server.models.generic.decoder import GenericDecoder
from quartet_server.models.registry import family_of
from quartet_server.rank.plan import LoadPlan
from quartet_server.wire.page_layout import PageLayout
from tests.support.engine import Engine, generation, load_decoder, random_prompt, reference_logits, torch_backend
from tests.support.paths import POOL_TOKENS, TOLERANCE, errors_by_path, native_backend
from tests.support.shrinking import HEAD_SIZE, save_shrunk
from tests.support.thread_ranks import sharded_engine


def changing_attention(**changes):
    def plant(monkeypatch):
        attention = paged.Attention
        monkeypatch.setattr(paged, "Attention", lambda scale, **fields: attention(scale, **fields | changes))

    return plant


def forget_the_state(monkeypatch):
    """Every step begins with a state of zeros, whether torch's code or a native mixer reads it."""
    forward = GenericDecoder.forward

    def forgetting(self, step, cache):
        for pages in step.state_pages:
            cache.pages[pages] = 0
        return forward(self, step, cache)

    monkeypatch.setattr(GenericDecoder, "forward", forgetting)


def overwrite_the_window(monkeypatch):
    monkeypatch.setattr(PageLayout, "window_start", lambda _, length, page_size: length // page_size * page_size)


def take_other_experts(monkeypatch):
    matrix_group = NativeBackend.matrix_group
    monkeypatch.setattr(
        NativeBackend, "matrix_group", lambda self, count, read: matrix_group(self, count, lambda index: read(-index))
    )


def share_no_kv(monkeypatch):
    monkeypatch.setattr(paged.PagedPass, "attend", _attend_to_first_layer(paged.PagedPass.attend))


def _attend_to_first_layer(attend):
    def planted(self, *arguments):
        self._calls = (call if call.writes else call._replace(kind=1 - call.kind) for call in self._calls)
        return attend(self, *arguments)

    return planted


def rescale_the_latent(monkeypatch):
    absorb = paged.LatentProjection.absorb
    monkeypatch.setattr(paged.LatentProjection, "absorb", lambda *arguments: 1.1 * absorb(*arguments))


# Each mechanism has a model type, changes to its default config, and a fault that its test must notice.
MECHANISMS = {
    "experts": ("qwen3_moe", {}, take_other_experts),
    "sinks": ("gpt_oss", {}, changing_attention(sinks=None)),
    "chunked attention": ("llama4_text", {}, changing_attention(chunk=None)),
    "sliding windows": ("gemma3_text", {}, overwrite_the_window),
    "shared KV of two shapes": ("gemma4_text", {"num_kv_shared_layers": 2}, share_no_kv),
    "latent attention": ("deepseek_v3", {}, rescale_the_latent),
    "sparse attention": ("deepseek_v32", {}, changing_attention(selected=None)),
    "sparse attention over groups": ("qwen4_text", {}, changing_attention(selected=None)),
    "delta rule": ("qwen3_5_text", {}, forget_the_state),
    "Mamba 2": ("nemotron_h", {}, forget_the_state),
    "Mamba, token by token": ("jamba", {}, forget_the_state),
    "no attention": ("mamba2", {}, forget_the_state),
}
QUICK = ("sinks", "chunked attention", "latent attention", "delta rule")


def save(folder, model_type, **changes):
    return save_shrunk(folder, transformers.AutoConfig.for_model(model_type, **changes))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in MECHANISMS]
)
def test_logits_equal_transformers_on_every_path(tmp_path, monkeypatch, name):
    model_type, changes, plant_fault = MECHANISMS[name]
    model = save(tmp_path, model_type, **changes)
    errors = errors_by_path(tmp_path, model, two_ranks=name != "no attention")
    assert max(errors.values()) < TOLERANCE, errors
    plant_fault(monkeypatch)
    assert max(errors_by_path(tmp_path, model).values()) > 10 * TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize("name", MECHANISMS)
def test_logits_equal_transformers_on_the_torch_path(tmp_path, name):
    model_type, changes, _ = MECHANISMS[name]
    model = save(tmp_path, model_type, **changes)
    errors = errors_by_path(tmp_path, model, lambda: torch_backend(page_size=16, step_tokens=50))
    assert max(errors.values()) < TOLERANCE, errors


@pytest.mark.long
@pytest.mark.parametrize("name", MECHANISMS)
def test_it_also_runs_in_bfloat16_as_on_a_gpu(tmp_path, name):
    model_type, changes, _ = MECHANISMS[name]
    model = save(tmp_path, model_type, **changes)
    engine = Engine(load_decoder(tmp_path, torch_backend(64, dtype=torch.bfloat16)), POOL_TOKENS, torch.bfloat16)
    prompt = random_prompt(10)
    engine.start(0, generation(prompt))
    engine.run()
    errors = torch.stack(engine.logits[0]) - reference_logits(model, prompt, engine.answer(0))
    assert errors.abs().median() < 0.1


def test_latent_attention_keeps_only_the_latent(tmp_path):
    config = save(tmp_path, "glm4_moe_lite").config
    (kind,) = load_decoder(tmp_path, native_backend()).cache_shape.kinds
    assert kind.shape.size == config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim)


def test_layers_that_share_kv_keep_none(tmp_path):
    save(tmp_path, "gemma4_text", num_kv_shared_layers=2)
    windowed, full = family_of(Checkpoint(tmp_path)).decoder.cache_shape(1).kinds
    assert (windowed.shape, windowed.window) == (KvShape(1, 2, HEAD_SIZE), 20)
    assert (full.shape, full.window) == (KvShape(1, 2, 2 * HEAD_SIZE), None)


def test_a_model_that_drops_keyword_arguments_on_the_way_to_its_attention_is_served(tmp_path):
    model = save(tmp_path, "nemotron")
    assert max(errors_by_path(tmp_path, model).values()) < TOLERANCE


def plan_of(folder, ranks=1, **options):
    model = WorkerModel(name="m", source=FolderSource(path=str(folder)), **options)
    settings = WorkerSettings(role="prefill", stages={"prefill": {}}, device="cpu", tensor_parallel=ranks, models=[])
    return LoadPlan(settings, model, folder, torch.device("cpu"))


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_experts_are_held_as_stored_cut_among_the_ranks_and_predicted(tmp_path, quantization):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 320}
    config = transformers.GraniteMoeConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path)
    plan = plan_of(tmp_path, ranks=2, quantization=quantization)
    with sharded_engine(tmp_path, lambda: plan.parts["decoder"].backend) as engine:
        held = [decoder.weight_bytes for decoder in engine.decoders]
    file_bytes = (tmp_path / "model.safetensors").stat().st_size
    assert held == pytest.approx([file_bytes / (4 if quantization == "int8" else 2)] * 2, rel=0.1)
    assert plan.profile().weight_bytes == pytest.approx(sum(held), rel=0.02)


def change_tensors(folder, change):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_a_missing_expert_is_named_and_a_tensor_too_many_is_noted(tmp_path):
    save(tmp_path, "mixtral")
    change_tensors(tmp_path, lambda tensors: tensors.update({"model.layers.0.gift": torch.ones(1)}))
    (note,) = plan_of(tmp_path).profile().notes
    assert "model.layers.0.gift" in note
    change_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.1.block_sparse_moe.experts.3.w2.weight"))
    with pytest.raises(LoadError, match=r"layers\.1\.mlp\.experts\.down_proj is \(7, "):
        load_decoder(tmp_path, native_backend())


@pytest.mark.parametrize(
    ("model_type", "words"),
    [("recurrent_gemma", "not supported"), ("bloom", "not supported"), ("minimax", "kind of attention or cache")],
)
def test_a_model_that_would_answer_wrongly_is_refused(tmp_path, model_type, words):
    save(tmp_path, model_type)
    with pytest.raises(LoadError, match=words):
        family_of(Checkpoint(tmp_path))
