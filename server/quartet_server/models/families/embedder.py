"""Embedding models, with the modules that their sentence-transformers files list, or else with mean pooling."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

from quartet_server.kernels.backend import Projection, tensor_bytes
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.families.scorers import ScorerBackbone, scoring_family
from quartet_server.models.families.sentence_files import (
    Module,
    default_prompt,
    modules_after_transformer,
    read_json,
    transformer_settings,
)
from quartet_server.models.family import Family
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import ScoringCard


class _Pooling(NamedTuple):
    legacy_flag: str
    """Older files set `pooling_mode_<legacy_flag>` in place of naming the mode."""
    pool: Callable[[Tensor], Tensor]
    """Reduces one input's hidden states, [tokens, width], to [width]."""


def _position_weighted_mean(hidden: Tensor) -> Tensor:
    weights = torch.arange(1, len(hidden) + 1).to(hidden)
    return weights @ hidden / weights.sum()


_POOLING_MODES = {
    "cls": _Pooling("cls_token", lambda hidden: hidden[0]),
    "max": _Pooling("max_tokens", lambda hidden: hidden.amax(0)),
    "mean": _Pooling("mean_tokens", lambda hidden: hidden.mean(0)),
    "mean_sqrt_len_tokens": _Pooling("mean_sqrt_len_tokens", lambda hidden: hidden.sum(0) / len(hidden) ** 0.5),
    "weightedmean": _Pooling("weightedmean_tokens", _position_weighted_mean),
    "lasttoken": _Pooling("lasttoken", lambda hidden: hidden[-1]),
}
_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU, "Sigmoid": nn.Sigmoid}


def _pooling_modes(folder: Path) -> list[str]:
    """Returns the modes of the Pooling module in this folder. Their results are concatenated."""
    config = read_json(folder / "config.json")
    modes = config.get("pooling_mode")
    if not modes:
        modes = [mode for mode, pooling in _POOLING_MODES.items() if config.get(f"pooling_mode_{pooling.legacy_flag}")]
    modes = [modes] if isinstance(modes, str) else list(modes)
    if not modes or not set(modes) <= _POOLING_MODES.keys():
        raise LoadError(f"{folder / 'config.json'} is missing, or names no pooling that is supported.")
    return modes


class EmbeddingModel(ScorerBackbone):
    """A transformer, its pooling, and any Dense and Normalize modules after that. An input's score is its embedding."""

    def __init__(self, modules: list[Module], weights: Weights) -> None:
        config = weights.checkpoint.config

        def build() -> Any:
            model = transformers.AutoModel.from_config(config)
            model.pooler = None  # it is not used, and many checkpoints lack it
            return model

        # A checkpoint that was saved with a head keeps the transformer under a prefix, such as `bert.`.
        super().__init__(weights, build, "", f"{transformers.MODEL_MAPPING[type(config)].base_model_prefix}.")
        pooling_folders = [module.folder for module in modules if module.kind == "Pooling"]
        self._modes = _pooling_modes(pooling_folders[0]) if pooling_folders else ["mean"]
        self._after_pooling: list[Callable[[Tensor], Tensor]] = []
        for module in modules:
            if module.kind == "Dense":
                self._after_pooling.append(self._load_dense(module.folder))
            elif module.kind == "Normalize":
                self._after_pooling.append(nn.functional.normalize)

    def score(self, ids: Tensor, types: Tensor, mask: Tensor) -> list[Tensor]:
        hidden = self.run(ids, types, mask).last_hidden_state
        lengths = mask.sum(1).tolist()
        pooled = torch.stack([self._pool(rows[:length].float()) for rows, length in zip(hidden, lengths, strict=True)])
        for module in self._after_pooling:
            pooled = module(pooled)
        return list(pooled)

    def _pool(self, hidden: Tensor) -> Tensor:
        return torch.cat([_POOLING_MODES[mode].pool(hidden) for mode in self._modes])

    def _load_dense(self, folder: Path) -> Callable[[Tensor], Tensor]:
        activation_name = read_json(folder / "config.json").get("activation_function", "Tanh").rpartition(".")[2]
        if activation_name not in _ACTIVATIONS or not (folder / "model.safetensors").is_file():
            raise LoadError(f"{folder.name} needs its weights in safetensors, and one of {', '.join(_ACTIVATIONS)}.")
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        matrix = self.backend.matrix(Projection(tensors["linear.weight"], tensors.get("linear.bias")))
        self.weight_bytes += tensor_bytes(matrix)
        activation = _ACTIVATIONS[activation_name]()
        dtype = self.backend.dtype  # if the lambda held `self`, unloading would have to wait for the cycle collector
        return lambda pooled: activation(matrix(pooled.to(dtype))).float()


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    if config.is_encoder_decoder:
        raise LoadError(f"Embedding with {config.model_type}, which has an encoder and a decoder, is not supported.")
    modules = modules_after_transformer(checkpoint.folder, "Pooling", "Dense", "Normalize")
    text_settings = transformer_settings(checkpoint.folder)
    prompt = default_prompt(checkpoint.folder)
    if prompt and any(not read_json(module.folder / "config.json").get("include_prompt", True) for module in modules):
        raise LoadError("A pooling that leaves out the default prompt is not supported.")
    card = ScoringCard(
        prefix=prompt,
        lower_case=text_settings.get("do_lower_case", False),
        normalized=bool(modules) and modules[-1].kind == "Normalize",
    )
    load = partial(EmbeddingModel, modules)
    return scoring_family(checkpoint, config, "embed", load, card, text_settings.get("max_seq_length"))
