"""Native blocks take the place of the modules that compute the same, and of no others."""

import pytest
import torch
import transformers
from transformers.models.granite import modeling_granite
from transformers.models.granitemoe import modeling_granitemoe
from transformers.models.lfm2 import modeling_lfm2

from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.native import NativeBackend
from quartet_server.kernels.int4 import Int4
from quartet_server.kernels.narrowing import Narrowing
from tests.support.engine import Engine, generation, largest_error, load_decoder, random_prompt
from tests.support.paths import POOL_TOKENS, TOLERANCE, errors_by_path, native_backend
from tests.support.shrinking import save_shrunk

WITH_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"]}

# Each has changes to its shrunk config, and is here for what the comment names.
FAMILIES = {
    "granitemoe": {"residual_multiplier": 0.3},  # a softmax over the chosen experts, and scaled results
    "qwen3_5_moe_text": {},  # the delta rule, gated heads that are partly rotated, and a weighed shared expert
    "nemotron_h": {},  # a state space, squared ReLU, no rotation, and a sigmoid router with a bias
    "lfm2": WITH_CONVOLUTIONS,
    "gpt_oss": {},  # alternating and clamped gates, half tables, and sinks
    "gemma3_text": {},  # norms after the blocks, whose weights lack their 1
    "olmo2": {},  # norms over all heads, and none before the blocks
    "glm4": {},  # neighbours that are rotated together
    "glm4_moe": {"n_routed_experts": 12, "n_group": 4, "topk_group": 2},  # groups of experts
    "granitemoehybrid": {},  # two blocks that read the same rows
}
QUICK = list(FAMILIES)[:4]


def save(folder, model_type, **changes):
    return save_shrunk(folder, transformers.AutoConfig.for_model(model_type), **changes)


def each_family():
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in FAMILIES]


@pytest.mark.parametrize("model_type", each_family())
def test_every_layer_runs_natively_and_gives_transformers_logits_in_every_build(tmp_path, model_type):
    model = save(tmp_path, model_type, **FAMILIES[model_type])
    for build in library.available():
        decoder = load_decoder(tmp_path, NativeBackend(build))
        assert decoder.fused["layer"] == model.config.num_hidden_layers
        assert largest_error(decoder, model, lengths=[1, 40], tokens=POOL_TOKENS) < TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize("model_type", FAMILIES)
def test_native_blocks_give_transformers_logits_on_every_path(tmp_path, model_type):
    model = save(tmp_path, model_type, **FAMILIES[model_type])
    errors = errors_by_path(tmp_path, model, two_ranks=True)
    assert max(errors.values()) < TOLERANCE, errors


@pytest.mark.parametrize("model_type", each_family())
def test_no_logit_depends_on_the_batch_or_the_chunks_even_with_narrow_activations(tmp_path, model_type):
    save(tmp_path, model_type, **FAMILIES[model_type])
    logits = []
    for step_tokens, others in ((288, ()), (17, (3, 30, 9))):
        backend = NativeBackend(library.best(), rounding=Int4(), narrowing=Narrowing.INT8)
        backend.step_tokens = step_tokens
        engine = Engine(load_decoder(tmp_path, backend), POOL_TOKENS)
        for length in (*others, 45):
            engine.start(length, generation(random_prompt(length), 8))
        engine.run()
        logits.append(torch.stack(engine.logits[45]))
    assert torch.equal(*logits)


def changing_output(owner, name, change):
    """Has a function of transformers give something else. `change` gets its output, and then its arguments."""

    def plant(monkeypatch):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: change(function(*given, **named), *given, **named))

    return plant


def scale_late_queries(monkeypatch):
    forward = modeling_granite.GraniteAttention.forward

    def changed(self, hidden_states, position_ids, **others):
        scale = 1 + (position_ids > 200)[..., None] / 100
        with self.q_proj.register_forward_hook(lambda _, __, queries: queries * scale):
            return forward(self, hidden_states, **others)

    monkeypatch.setattr(modeling_granite.GraniteAttention, "forward", changed)


def take_another_epsilon(output, norm, rows):
    return norm.weight * rows / (rows.pow(2).mean(-1, keepdim=True) + 2 * norm.variance_epsilon).sqrt()


# Changes that show only in rare numbers, or a little. Each has its model, and the kind of module that it hides.
VARIANTS = {
    "clamped keys": (
        "granite",
        "attention",
        changing_output(modeling_granite, "apply_rotary_pos_emb", lambda both, *_: (both[0], both[1].clamp(-99, 99))),
    ),
    "queries that grow late in the context": ("granite", "attention", scale_late_queries),
    "a clamped activation": (
        "granite",
        "feed-forward",
        changing_output(transformers.activations.SiLUActivation, "forward", lambda output, *_: output.clamp(max=99)),
    ),
    "another epsilon": (
        "granite",
        "norm",
        changing_output(modeling_granite.GraniteRMSNorm, "forward", take_another_epsilon),
    ),
    "a scaled layer": (
        "granite",
        "layer",
        changing_output(modeling_granite.GraniteDecoderLayer, "forward", lambda output, *_, **__: output * 1.0001),
    ),
    "heavier experts": (
        "granitemoe",
        "sparse block",
        changing_output(
            modeling_granitemoe.GraniteMoeTopKRouter,
            "forward",
            lambda three, *_: (three[0], three[1] * 1.001, three[2]),
        ),
    ),
    "a clamped convolution": (
        "lfm2",
        "mixer",
        changing_output(modeling_lfm2, "causal_conv1d_forward", lambda output, *_, **__: output.clamp(-99, 99)),
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_module_that_computes_something_else_keeps_its_own_code(tmp_path, monkeypatch, variant):
    model_type, kind, plant = VARIANTS[variant]
    model = save(tmp_path, model_type, **FAMILIES.get(model_type, {}))
    assert load_decoder(tmp_path, native_backend()).fused[kind]
    plant(monkeypatch)
    decoder = load_decoder(tmp_path, native_backend())
    assert not decoder.fused[kind]
    assert largest_error(decoder, model, lengths=[40], tokens=POOL_TOKENS) < TOLERANCE
