"""Reads a LoRA adapter that peft has saved, and checks it against the layers of a model."""

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import regex
import safetensors.torch
import torch
from torch import Tensor

from quartet_server.kernels.adapters import LowRank
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.storage.selection import ADAPTER_CONFIG, ADAPTER_WEIGHTS

PATTERN_SECONDS = 1

# These options are followed, or only say how the adapter was trained or which layers it has. Its tensors say that too.
_KNOWN_OPTIONS = frozenset(
    """alpha_pattern auto_mapping base_model_name_or_path bias enable_lora ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform lora_alpha
    lora_dropout megatron_core merge_weights peft_type peft_version qalora_group_size r rank_pattern revision
    runtime_config target_modules task_type use_rslora""".split()  # noqa: SIM905
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base model's weights as they are."""
_TENSOR_NAME = regex.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.(?P<side>lora_A|lora_B|base_layer)\.weight")
_WRAPPERS = regex.compile(r"^((model|language_model|text_model|thinker|transformer|backbone)\.)+")

LayerShapes = Mapping[str, tuple[int, int]]
"""The outputs and inputs of each layer that can take an adapter, by its `layer_name`."""


def layer_name(module: str) -> str:
    """Drops from a module's path the models that wrap it, which differ by class and by transformers' release."""
    return str(_WRAPPERS.sub("", module))


class Lora(NamedTuple):
    fingerprint: str
    """A hash of the adapter's content."""
    terms: dict[str, LowRank]
    base_weights: dict[str, Tensor]
    """peft saves the output head beside its term. The adapter fits only a model that has the same."""


def read_lora(folder: Path, layers: LayerShapes) -> Lora:
    """Raises a `LoadError` unless the adapter would give here what it gives in peft."""
    config_bytes, weight_bytes = (_read_file(folder, name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS))
    config = _parse_config(config_bytes)
    try:
        tensors = safetensors.torch.load(weight_bytes)
    except safetensors.SafetensorError as error:
        raise LoadError(f"Its {ADAPTER_WEIGHTS} is damaged: {error}") from error
    sides_by_module: dict[str, dict[str, Tensor]] = {}
    unmatched = []
    for name, tensor in sorted(tensors.items()):
        parts = _TENSOR_NAME.fullmatch(name)
        if not (parts and layer_name(parts["module"]) in layers):
            unmatched.append(name)
        elif not (tensor.is_floating_point() and tensor.itemsize > 1 and tensor.isfinite().all()):
            raise LoadError(f"Its tensor {name} must hold finite floats of 16 bits or more.")
        else:
            sides_by_module.setdefault(parts["module"], {})[parts["side"]] = tensor
    if unmatched:
        raise LoadError(
            f"{len(unmatched)} of its {len(tensors)} tensors match no layer that takes an adapter, such as "
            f"{unmatched[0]}. Those are the language model's linear layers, without routed experts and embeddings. "
            "Check that it was made for this model, or merge it into the weights."
        )
    base_weights = {
        layer_name(module): sides.pop("base_layer")
        for module, sides in sides_by_module.items()
        if "base_layer" in sides
    }
    terms = {layer_name(module): _term(module, sides, config, layers) for module, sides in sides_by_module.items()}
    if not terms or len(terms) < len(sides_by_module):
        raise LoadError("It has two terms for one layer." if terms else f"Its {ADAPTER_WEIGHTS} holds no tensor.")
    digest = hashlib.sha256(weight_bytes)
    digest.update(repr([term.scale for term in terms.values()]).encode())
    return Lora(digest.hexdigest()[:32], terms, base_weights)


def check_base_weights(lora: Lora, checkpoint: Checkpoint) -> None:
    """Raises unless the weights that the adapter has brought along are the model's own."""
    for layer, weight in lora.base_weights.items():
        plain = (name for name in checkpoint.names("") if not checkpoint.is_quantized(name))
        alike = (checkpoint.tensor(name, *weight.shape) for name in plain if checkpoint.shape(name) == weight.shape)
        if not any(torch.equal(stored, weight.to(stored.dtype)) for stored in alike):
            raise LoadError(
                f"It has a {layer} of its own, which differs from the model's. If only the model's quantization makes "
                "it differ, save it with save_embedding_layers=False."
            )


def _read_file(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except FileNotFoundError:
        raise LoadError(f"There is no {name} in {folder}. An adapter is a folder that peft has saved.") from None


def _parse_config(text: bytes) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"Its {ADAPTER_CONFIG} is not JSON: {error}.") from error
    kind = config.get("peft_type") if isinstance(config, dict) else None
    if kind != "LORA":
        raise LoadError(f"Its peft_type is {kind}, and only LORA is served.")
    unfollowed = [name for name, value in config.items() if value and name not in _KNOWN_OPTIONS]
    if config.get("bias") not in (None, "none"):
        unfollowed.append("bias")
    if config.get("init_lora_weights") not in _PLAIN_STARTS:
        unfollowed.append("init_lora_weights")
    if unfollowed:
        options = ", ".join(f"{name}: {json.dumps(config[name])[:80]}" for name in unfollowed)
        raise LoadError(f"Its {ADAPTER_CONFIG} has {options}, which is not followed. Merge it into the weights.")
    return dict(config)


def _term(module: str, sides: Mapping[str, Tensor], config: Mapping[str, Any], layers: LayerShapes) -> LowRank:
    outputs, inputs = layers[layer_name(module)]
    rank = _option_for(module, config, "r", "rank_pattern")
    for side, shape in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank))):
        if side not in sides:
            raise LoadError(f"It has no {side} for {module}.")
        if sides[side].shape != shape or not rank:
            raise LoadError(
                f"Its {module}.{side} is {tuple(sides[side].shape)}, where this model and its rank call for {shape}. "
                "Check that it was made for this model."
            )
    alpha = _option_for(module, config, "lora_alpha", "alpha_pattern")
    return LowRank(sides["lora_A"], sides["lora_B"], alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _option_for(module: str, config: Mapping[str, Any], name: str, patterns_name: str) -> float:
    """As in peft, the first pattern that matches the end of the module's path holds, and both options default to 8."""
    try:
        patterns = (config.get(patterns_name) or {}).items()
        matching = (
            value for key, value in patterns if regex.match(rf"(.*\.)?({key})$", module, timeout=PATTERN_SECONDS)
        )
        value = next(matching, config.get(name, 8))
    except (AttributeError, regex.error, TimeoutError) as error:
        raise LoadError(f"Its {patterns_name} cannot be used: {error}.") from error
    if type(value) not in (int, float) or not math.isfinite(value):
        raise LoadError(f"Its {name} for {module} must be a number, and is {json.dumps(value)[:80]}.")
    number: float = value
    return number
