"""Writes a checkpoint in each quantised format, and says which weights that format's own reader makes of it.

compressed-tensors' formats are written and read by that library. The others follow their specifications, in NumPy.
"""

import json
import re
import shutil
from functools import partial

import numpy as np
import safetensors.torch
import torch
import transformers

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def _spread(scales, shape, block):
    return np.repeat(np.repeat(scales, block[0], 0), block[1], 1)[: shape[0], : shape[1]]


def _block_maxima(weight, block):
    rows, columns = (range(0, size, side) for size, side in zip(weight.shape, block, strict=True))
    return np.maximum.reduceat(np.maximum.reduceat(np.abs(weight), rows, 0), columns, 1) + 1e-8


def _fp8(weight, suffix, block=None):
    sides = block or weight.shape
    scales = _block_maxima(weight, sides) / 448
    codes = torch.tensor(weight / _spread(scales, weight.shape, sides)).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, suffix: torch.tensor(scales if block else scales[0, 0])}
    return tensors, codes.float().numpy() * _spread(scales, weight.shape, sides)


def _fp4(weight, scales, group):
    spread = _spread(scales, weight.shape, (1, group))
    magnitudes = np.searchsorted((FP4[:7] + FP4[1:8]) / 2, np.abs(weight / spread))
    codes = (magnitudes + 8 * (weight < 0)).astype(np.uint8)
    return torch.tensor(codes[:, ::2] + 16 * codes[:, 1::2]), FP4[codes] * spread


def _nvfp4(weight):
    overall = np.float32(np.abs(weight).max() / 6 / 448)
    scales = torch.tensor(_block_maxima(weight, (1, 16)) / 6 / overall).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    packed, values = _fp4(weight, scales.float().numpy() * overall, 16)
    unused = {"input_scale": torch.tensor(1.0)}
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": torch.tensor(overall), **unused}, values


def mxfp4(weight):
    """Returns one expert's blocks and scales as gpt-oss stores them, and its weights."""
    exponents = np.ceil(np.log2(_block_maxima(weight, (1, 32)) / 6))
    packed, values = _fp4(weight, np.exp2(exponents), 32)
    return packed.unflatten(1, (-1, 16)), torch.tensor(exponents + 127).to(torch.uint8), values


def _words(fields, bits, order=None):
    """Packs each row's numbers into 32-bit words, the lowest bits first, in this order."""
    by_word = fields.astype(np.uint32).reshape(len(fields), -1, 32 // bits)[..., order or slice(None)]
    return torch.tensor((by_word << np.arange(0, 32, bits, dtype=np.uint32)).sum(2, dtype=np.uint32).view(np.int32))


def _integers(weight, bits, groups):
    """Returns the codes, zero points, scales and values of an asymmetric rounding. `groups` has each input's."""
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = np.stack([np.minimum(columns.min(1), 0) for columns in members], 1)
    high = np.stack([np.maximum(columns.max(1), 1e-3) for columns in members], 1)
    scales = ((high - low) / (2**bits - 1)).astype(np.float16)
    zeros = np.clip(np.round(-low / scales), 1, 2**bits - 1)
    codes = np.clip(np.round(weight / scales[:, groups] + zeros[:, groups]), 0, 2**bits - 1)
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups]


def int4(name, weight):
    """Returns the values that `quantization: int4` is documented to give a weight whose inputs fill whole groups."""
    if "embed_tokens" in name or "lm_head" in name:
        groups = weight.reshape(len(weight), -1, 64)
        scales = torch.tensor(np.maximum(np.abs(groups).max(-1, keepdims=True), 1e-20) / 127).bfloat16().float().numpy()
        return (np.clip(np.round(groups / scales), -127, 127) * scales).reshape(weight.shape)
    groups = weight.reshape(*weight.shape[:-1], -1, 32)
    low = np.minimum(groups.min(-1, keepdims=True), 0)
    high = np.maximum(groups.max(-1, keepdims=True), 1e-20)
    scales = torch.tensor((high - low) / 15).bfloat16().float().numpy()
    zeros = np.clip(np.round(-low / scales), 0, 15)
    return ((np.clip(np.round(groups / scales) + zeros, 0, 15) - zeros) * scales).reshape(weight.shape)


def _awq(weight):
    codes, zeros, scales, values = _integers(weight, 4, np.arange(weight.shape[1]) // 32)
    pack = partial(_words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": torch.tensor(scales.T)}, values


def _gptq(weight, bits, zero_offset, shuffled):
    groups = np.arange(weight.shape[1], dtype=np.int32) // 32
    groups = np.random.default_rng(0).permutation(groups) if shuffled else groups
    codes, zeros, scales, values = _integers(weight, bits, groups)
    packed = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - zero_offset, bits)}
    return {**packed, "scales": torch.tensor(scales.T), "g_idx": torch.tensor(groups)}, values


def _compressed(layout, **options):
    def write(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
        from compressed_tensors.quantization.lifecycle.forward import dequantize
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        arguments = QuantizationArgs(**options)
        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        block = options.get("block_structure") or (1, options.get("group_size", weight.shape[1]))
        high = torch.tensor(_block_maxima(weight, block))
        low = -high if arguments.symmetric else -high * torch.linspace(0.7, 1.3, len(high))[:, None]
        tensors = {"weight": torch.tensor(weight)}
        if options["strategy"] == "tensor_group":
            tensors["weight_global_scale"] = generate_gparam(low.min(), high.max())
        scales = calculate_qparams(low, high, arguments, tensors.get("weight_global_scale"))
        tensors["weight_scale"], tensors["weight_zero_point"] = scales
        compressor = BaseCompressor.get_value_from_registry(layout)
        tensors = compressor.compress(tensors, scheme)
        if "fp4" not in layout:
            return tensors, compressor.decompress(tensors, scheme)["weight"].float().numpy()
        # For these, `decompress` rounds to bfloat16. So its steps are taken here, in float32.
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

        values = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
        scale = compressor._decompress_scale(tensors["weight_scale"], torch.float32)
        return tensors, dequantize(
            values, scale, args=arguments, global_scale=tensors.get("weight_global_scale")
        ).numpy()

    weights = {name: value for name, value in options.items() if "dtype" not in name}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return write, {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


_FP4_GROUPS = {"num_bits": 4, "type": "float"}
# Each format has the function that quantises one weight, and its `quantization_config`.
FORMATS = {
    "fp8 in blocks": (
        partial(_fp8, suffix="weight_scale_inv", block=(40, 40)),  # so that last blocks are ragged
        {"quant_method": "fp8", "weight_block_size": [40, 40]},
    ),
    "modelopt fp8": (partial(_fp8, suffix="weight_scale"), {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt nvfp4": (_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}),
    "gptq in the order of activations": (
        partial(_gptq, bits=4, zero_offset=1, shuffled=True),
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    ),
    "gptq v2 in 8 bits": (
        partial(_gptq, bits=8, zero_offset=0, shuffled=False),
        {"quant_method": "gptq", "bits": 8, "group_size": 32, "checkpoint_format": "gptq_v2"},
    ),
    "compressed fp8": _compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "compressed int8": _compressed("int-quantized", num_bits=8, strategy="channel"),
    "compressed int8, packed": _compressed("pack-quantized", num_bits=8, strategy="channel"),
    "compressed int4": _compressed("pack-quantized", num_bits=4, strategy="group", group_size=32),
    "compressed int4, asymmetric": _compressed(
        "pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False
    ),
    "compressed nvfp4": _compressed(
        "nvfp4-pack-quantized", **_FP4_GROUPS, strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn
    ),
    "compressed mxfp4": _compressed(
        "mxfp4-pack-quantized", **_FP4_GROUPS, strategy="group", group_size=32, scale_dtype=torch.uint8
    ),
}


def save_both(source, folder, stored, unpacked, settings, auto=transformers.AutoModelForCausalLM):
    """Saves `stored` in a folder, with the source's other files. Returns transformers' model of `unpacked`."""
    for target, tensors in ((folder / "unpacked", unpacked), (folder, stored)):
        target.mkdir(parents=True, exist_ok=True)
        for file in [*source.glob("*.json"), *source.glob("*.jinja")]:
            shutil.copyfile(file, target / file.name)
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(contiguous, target / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    return auto.from_pretrained(folder / "unpacked", dtype=torch.float32, attn_implementation="eager").eval()


def save_quantized(source, folder, format_name, layers=r".*layers\..*(proj\w*|w\d)", **options):
    """Quantises the layers whose names match, and returns transformers' model of the weights that they then have."""
    write, settings = FORMATS[format_name]
    stored = {}
    unpacked = safetensors.torch.load_file(source / "model.safetensors")
    for name, tensor in list(unpacked.items()):
        layer = name.removesuffix(".weight")
        if tensor.ndim != 2 or layer == name or not re.fullmatch(layers, layer):
            stored[name] = tensor
            continue
        parts, values = write(tensor.float().numpy())
        stored |= {f"{layer}.{suffix}": part for suffix, part in parts.items()}
        unpacked[name] = torch.tensor(values, dtype=torch.float32)
    return save_both(source, folder, stored, unpacked, settings, **options)
