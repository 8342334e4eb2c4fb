"""Reads how a checkpoint says that it is quantised, and refuses what cannot be served."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quartet_server.models.errors import LoadError

_FORMATS = "FP8, compressed-tensors, AWQ, GPTQ, MXFP4 and ModelOpt's FP8 and NVFP4"
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")


@dataclass(frozen=True)
class QuantizationSettings:
    """What the tensors alone do not say. The format of each layer follows from its own tensors."""

    method: str
    block_sides: tuple[int, ...]
    """The sizes that a group or a block's side may have. A last one may be shorter, so shapes do not tell."""
    zero_offset: int = 0
    """What the stored zero points lack. GPTQ's first format stores each one less."""
    quantizes_activations: bool = False
    """Whether it was made to run with activations or KV quantised too."""


def read_settings(config: Any, folder: Path) -> QuantizationSettings | None:
    """Returns None for a checkpoint that is not quantised."""
    values = getattr(config, "quantization_config", None)
    values = values or getattr(getattr(config, "text_config", None), "quantization_config", None)
    modelopt_file = folder / "hf_quant_config.json"
    if not values and modelopt_file.is_file():
        values = {"quant_method": "modelopt", **json.loads(modelopt_file.read_bytes()).get("quantization", {})}
    if not values:
        return None
    method = str(values.get("quant_method")).lower()
    match method:
        case "fp8":
            return QuantizationSettings(method, tuple(values.get("weight_block_size") or ()), 0, True)
        case "mxfp4":
            return QuantizationSettings(method, (32,))
        case "awq" | "gptq":
            return _integer_settings(method, values)
        case "compressed-tensors":
            return _compressed_tensors_settings(values)
        case "modelopt":
            layers = values.get("quantized_layers") or {}
            for algorithm in {each.get("quant_algo") for each in (values, *layers.values())} - {*_MODELOPT_ALGORITHMS}:
                raise _refusal(f"ModelOpt's {algorithm}")
            return QuantizationSettings(method, (16, 128), 0, True)
    raise _refusal(method)


def _integer_settings(method: str, values: dict[str, Any]) -> QuantizationSettings:
    bits = values.get("bits", values.get("w_bit", 4))
    layout = str(values.get("checkpoint_format") or values.get("format") or "gptq").lower()
    if method == "awq":
        layout = str(values.get("version") or values.get("format") or "gemm").lower()
    layouts, widths = (("gemm",), (4,)) if method == "awq" else (("gptq", "gptq_v2"), (4, 8))
    if bits not in widths or layout not in layouts:
        raise _refusal(f'{method.upper()} with {bits} bits in the layout "{layout}"')
    return QuantizationSettings(method, (values.get("group_size", 128),), zero_offset=int(layout == "gptq"))


def _compressed_tensors_settings(values: dict[str, Any]) -> QuantizationSettings:
    if values.get("transform_config"):
        raise _refusal("compressed-tensors with transforms")
    if (values.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _refusal("compressed-tensors with sparse storage")
    groups = list((values.get("config_groups") or {}).values())
    sides: list[int] = []
    for group in groups:
        weights = group.get("weights") or {"num_bits": 8}
        layout = group.get("format") or values.get("format") or ""
        if weights.get("num_bits") not in (4, 8) or weights.get("type", "int") not in ("int", "float"):
            raise _refusal(f"compressed-tensors' {weights.get('num_bits')}-bit {weights.get('type')} weights")
        if layout.startswith(("marlin", "lut")):
            raise _refusal(f"compressed-tensors' {layout}")
        sides += weights.get("block_structure") or [weights.get("group_size") or -1]
    has_activations = values.get("kv_cache_scheme") or any(group.get("input_activations") for group in groups)
    return QuantizationSettings("compressed-tensors", tuple(sides), 0, bool(has_activations))


def _refusal(what: str) -> LoadError:
    return LoadError(f"The checkpoint is quantised as {what}, which is not supported. Quartet reads {_FORMATS}.")
