"""Quantised checkpoints, against transformers on the weights that each format's own reader makes of them."""

import json

import pytest
import safetensors.torch
import torch
import transformers

from quartet_server.kernels import choice
from quartet_server.kernels.cpu import library
from quartet_server.kernels.int4 import Int4
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.rank import plan as plan_module
from tests.support.engine import largest_error, load_decoder, save_tiny, tiny_config, torch_backend
from tests.support.paths import TOLERANCE, errors_by_path, native_backend
from tests.support.quantizing import FORMATS, int4, mxfp4, save_both, save_quantized
from tests.support.shrinking import save_shrunk
from tests.unit.models.test_generic import change_tensors, plan_of

SIZES = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.15}  # two ranks cut 96 inside a group


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tiny(folder, tiny_config("llama", **SIZES, attention_bias=True))
    return folder


@pytest.mark.parametrize("format_name", FORMATS)
def test_logits_equal_transformers_in_each_format(llama, tmp_path, format_name):
    model = save_quantized(llama, tmp_path, format_name)
    errors = errors_by_path(tmp_path, model, two_ranks=True)
    assert max(errors.values()) < TOLERANCE, errors
    decoder = load_decoder(tmp_path, native_backend())
    assert decoder.weight_bytes < 0.6 * load_decoder(llama, native_backend()).weight_bytes
    assert largest_error(load_decoder(tmp_path, torch_backend()), model, lengths=[40]) < TOLERANCE
    assert largest_error(load_decoder(llama, native_backend()), model, lengths=[40]) > 5 * TOLERANCE


@pytest.mark.parametrize("layers", [r".*(k_proj|up_proj)", "lm_head|model.embed_tokens"])
def test_the_format_may_differ_by_layer(llama, tmp_path, layers):
    model = save_quantized(llama, tmp_path, "compressed int4", layers)
    decoder = load_decoder(tmp_path, native_backend())
    assert largest_error(decoder, model, lengths=[40]) < TOLERANCE
    assert decoder.weight_bytes == pytest.approx((tmp_path / "model.safetensors").stat().st_size, rel=0.05)


@pytest.mark.parametrize(("model_type", "format_name"), [("mixtral", "awq"), ("qwen3_moe", "fp8 in blocks")])
def test_experts_stay_packed_and_are_predicted(tmp_path, model_type, format_name):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "num_experts": 8}
    save_tiny(tmp_path / "floats", tiny_config(model_type, **sizes, num_experts_per_tok=2, initializer_range=0.1))
    folder = tmp_path / "quantised"
    model = save_quantized(tmp_path / "floats", folder, format_name)
    assert max(errors_by_path(folder, model, two_ranks=True).values()) < TOLERANCE
    held = load_decoder(folder, native_backend()).weight_bytes
    assert held == pytest.approx((folder / "model.safetensors").stat().st_size, rel=0.15)
    assert plan_of(folder).profile().weight_bytes == pytest.approx(held, rel=0.05)


@pytest.mark.parametrize("model_type", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.long)])
def test_int4_gives_transformers_logits_on_the_rounded_weights_and_is_predicted(tmp_path, model_type):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128, "num_experts": 4}
    model = save_tiny(tmp_path, tiny_config(model_type, **sizes, num_experts_per_tok=2, initializer_range=0.05))
    left = ["layers.0.self_attn.o_proj"]
    plan = plan_of(tmp_path, quantization="int4", unquantized_layers=left, activations="wide")
    decoder = load_decoder(tmp_path, plan.parts["decoder"].backend)
    assert largest_error(decoder, model, lengths=[40]) > 50 * TOLERANCE
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and left[0] not in name and ".gate." not in name:  # a router stays as it is
            parameter.data = torch.tensor(int4(name, parameter.detach().numpy()))
    errors = errors_by_path(tmp_path, model, lambda: plan.parts["decoder"].backend, two_ranks=True)
    assert max(errors.values()) < TOLERANCE, errors
    in_torch = load_decoder(tmp_path, torch_backend(rounding=Int4(tuple(left))))
    assert largest_error(in_torch, model, lengths=[40]) < TOLERANCE
    assert plan.profile().weight_bytes == pytest.approx(decoder.weight_bytes, rel=0.1)


def test_gpt_oss_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = tmp_path / "floats"
    sizes = {"num_local_experts": 4, "head_dim": 16, "sliding_window": 20}
    save_tiny(source, tiny_config("gpt_oss", **SIZES, **sizes))
    unpacked = safetensors.torch.load_file(source / "model.safetensors")
    stored = dict(unpacked)
    for name in [name for name in unpacked if name.endswith(("gate_up_proj", "down_proj"))]:
        blocks, scales, _ = zip(*(mxfp4(expert.T.numpy()) for expert in stored.pop(name)), strict=True)
        stored |= {f"{name}_blocks": torch.stack(blocks), f"{name}_scales": torch.stack(scales)}
        unpacked[name] = convert_moe_packed_tensors(torch.stack(blocks), torch.stack(scales), dtype=torch.float32)
    model = save_both(source, tmp_path / "packed", stored, unpacked, {"quant_method": "mxfp4"})
    assert max(errors_by_path(tmp_path / "packed", model, two_ranks=True).values()) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "format_name", "lies_transposed", "is_stored_transposed"),
    [
        ("qwen3_moe", "fp8 in blocks", False, False),
        pytest.param("qwen3_vl_moe", "fp8 in blocks", False, True, marks=pytest.mark.long),
        pytest.param("qwen3_vl_moe", "modelopt nvfp4", False, False, marks=pytest.mark.long),
        pytest.param("llama4_text", "modelopt nvfp4", True, True, marks=pytest.mark.long),
        pytest.param("llama4_text", "modelopt fp8", True, True, marks=pytest.mark.long),
        pytest.param("llama4_text", "compressed fp8", True, True, marks=pytest.mark.long),
    ],
)
def test_stacks_of_fused_experts_stay_packed(tmp_path, model_type, format_name, lies_transposed, is_stored_transposed):
    source = tmp_path / "floats"
    model = save_shrunk(source, transformers.AutoConfig.for_model(model_type))
    write, settings = FORMATS[format_name]
    unpacked = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    stored = dict(unpacked)
    for name in [name for name in unpacked if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        stack = unpacked[name].mT if lies_transposed else unpacked[name]
        parts, values = zip(*(write(expert.contiguous().numpy()) for expert in stack), strict=True)
        stack.copy_(torch.stack([torch.tensor(each) for each in values]))
        for suffix in parts[0]:
            stored_name = name if suffix == "weight" else f"{name}_{suffix.replace('weight_scale_inv', 'scale_inv')}"
            stored[stored_name] = torch.stack(
                [own[suffix].t() if is_stored_transposed else own[suffix] for own in parts]
            )
    folder = tmp_path / "packed"
    auto = transformers.AutoModelForImageTextToText if "_vl_" in model_type else transformers.AutoModelForCausalLM
    model = save_both(source, folder, stored, unpacked, settings, auto)
    assert max(errors_by_path(folder, model, two_ranks=True).values()) < TOLERANCE
    assert largest_error(load_decoder(source, native_backend()), model, lengths=[40]) > 5 * TOLERANCE
    held = load_decoder(folder, native_backend()).weight_bytes
    assert held < 0.8 * load_decoder(source, native_backend()).weight_bytes
    assert plan_of(folder).profile().weight_bytes == pytest.approx(held, rel=0.1)


def test_latent_attention_in_fp8(tmp_path):
    save_shrunk(tmp_path / "floats", transformers.DeepseekV3Config())
    model = save_quantized(tmp_path / "floats", tmp_path / "fp8", "fp8 in blocks")
    assert largest_error(load_decoder(tmp_path / "fp8", native_backend()), model, lengths=[40]) < TOLERANCE


def test_modelopts_own_file_is_read_and_unused_scales_are_noted(llama, tmp_path):
    model = save_quantized(llama, tmp_path, "modelopt nvfp4")
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert largest_error(load_decoder(tmp_path, native_backend()), model, lengths=[40]) < TOLERANCE
    (note,) = plan_of(tmp_path).profile().notes
    assert "scales for activations and KV are not used" in note


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "as bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ with 3 bits"),
        ({"quant_method": "awq", "version": "gemv"}, '"gemv"'),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"R1": {}}}}, "transforms"),
    ],
)
def test_another_format_is_refused_from_the_config(llama, tmp_path, settings, words):
    config = json.loads((llama / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    with pytest.raises(LoadError, match=words):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "tensor", "words"),
    [
        ("g_idx", torch.full((64,), 2, dtype=torch.int32), "index of groups"),
        ("scales", torch.ones(2, 63), "cannot be read"),
        ("pre_quant_scale", torch.ones(64), "not supported"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(llama, tmp_path, suffix, tensor, words):
    save_quantized(llama, tmp_path, "gptq v2 in 8 bits")
    change_tensors(tmp_path, lambda tensors: tensors.update({f"model.layers.1.self_attn.o_proj.{suffix}": tensor}))
    with pytest.raises(LoadError, match=rf"layers\.1\.self_attn\.o_proj.*{words}"):
        load_decoder(tmp_path, native_backend())


@pytest.mark.parametrize(
    ("options", "is_narrow"),
    [
        ({}, True),
        ({"activations": "wide"}, False),
        ({"kv_cache_dtype": "float32"}, False),
        ({"dtype": "float32"}, False),
        ({"kv_cache_dtype": "float32", "activations": "int8"}, True),
    ],
    ids=str,
)
def test_activations_are_narrow_unless_the_model_asks_for_precision(llama, tmp_path, options, is_narrow):
    if not library.load(library.best()).api.qt_multiplies_bytes():
        pytest.skip("This processor does not multiply bytes.")
    model = save_quantized(llama, tmp_path, "compressed int4")
    decoder = load_decoder(tmp_path, plan_of(tmp_path, **options).parts["decoder"].backend)
    error = largest_error(decoder, model, lengths=[40])
    assert (error > TOLERANCE) == is_narrow
    assert error < 0.3


@pytest.mark.parametrize("has_products", [False, True])
def test_bfloat16_activations_are_used_where_the_processor_has_them_and_otherwise_noted(
    tmp_path, monkeypatch, has_products
):
    for module in (choice, plan_module):
        monkeypatch.setattr(module, "multiplies_bfloat16", lambda: has_products)
    model = save_tiny(tmp_path, tiny_config("llama", **SIZES), dtype=torch.bfloat16)
    plan = plan_of(tmp_path, activations="bfloat16")
    error = largest_error(load_decoder(tmp_path, plan.parts["decoder"].backend), model, lengths=[40])
    assert (error > TOLERANCE) == has_products
    assert error < 0.1
    assert any("has no such products" in note for note in plan.profile().notes) != has_products
