"""Embedding models, with the steps that their sentence-transformers files list. Without those, the tokens' mean."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

from quartet_server.kernels.backend import Projection, tensor_bytes
from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.families.scorers import Backbone, scoring_family
from quartet_server.models.family import Family
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import ScoringCard

# Each takes one input's rows. The key is the mode's name, and with it goes the flag that older files set instead.
_POOLINGS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda rows: rows[0]),
    "max": ("max_tokens", lambda rows: rows.amax(0)),
    "mean": ("mean_tokens", lambda rows: rows.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda rows: rows.sum(0) / len(rows) ** 0.5),
    "weightedmean": (
        "weightedmean_tokens",
        lambda rows: (w := torch.arange(1, len(rows) + 1).to(rows)) @ rows / w.sum(),
    ),
    "lasttoken": ("lasttoken", lambda rows: rows[-1]),
}
_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU, "Sigmoid": nn.Sigmoid}

Steps = list[tuple[str, Path]]


def _settings(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _steps(folder: Path) -> Steps:
    """The kind and the folder of each step after the transformer."""
    steps = [(it["type"].rpartition(".")[2], folder / it["path"]) for it in _settings(folder / "modules.json")][1:]
    for kind, path in steps:
        if kind not in ("Pooling", "Dense", "Normalize") or folder not in path.parents or ".." in path.parts:
            raise LoadError(f"The sentence-transformers module {kind} in {path.name} is not supported.")
    return steps


def _modes(folder: Path) -> list[str]:
    config = _settings(folder / "config.json")
    modes = config.get("pooling_mode") or [
        m for m, (flag, _) in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")
    ]
    modes = [modes] if isinstance(modes, str) else list(modes)
    if not modes or not set(modes) <= _POOLINGS.keys():
        raise LoadError(f"{folder / 'config.json'} is missing, or names no pooling that is supported.")
    return modes


class _Embedder(Backbone):
    def __init__(self, steps: Steps, weights: Weights) -> None:
        config = weights.checkpoint.config

        def build() -> Any:
            model = transformers.AutoModel.from_config(config)
            model.pooler = None  # it is not used, and many checkpoints lack it
            return model

        super().__init__(weights, build, "", f"{transformers.MODEL_MAPPING[type(config)].base_model_prefix}.")
        self._modes = next((_modes(folder) for kind, folder in steps if kind == "Pooling"), ["mean"])
        self._after: list[Callable[[Tensor], Tensor]] = [
            self._dense(folder) if kind == "Dense" else nn.functional.normalize
            for kind, folder in steps
            if kind != "Pooling"
        ]

    def score(self, ids: Tensor, types: Tensor, mask: Tensor) -> list[Tensor]:
        hidden = self.run(ids, types, mask).last_hidden_state
        inputs = [rows[:length].float() for rows, length in zip(hidden, mask.sum(1).tolist(), strict=True)]
        pooled = torch.stack([torch.cat([_POOLINGS[mode][1](rows) for mode in self._modes]) for rows in inputs])
        for step in self._after:
            pooled = step(pooled)
        return list(pooled)

    def _dense(self, folder: Path) -> Callable[[Tensor], Tensor]:
        name = _settings(folder / "config.json").get("activation_function", "Tanh").rpartition(".")[2]
        if name not in _ACTIVATIONS or not (folder / "model.safetensors").is_file():
            raise LoadError(f"{folder.name} needs its weights in safetensors, and one of {', '.join(_ACTIVATIONS)}.")
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        matrix = self.backend.matrix(Projection(tensors["linear.weight"], tensors.get("linear.bias")))
        self.weight_bytes += tensor_bytes(matrix)
        activation, dtype = _ACTIVATIONS[name](), self.backend.dtype
        return lambda pooled: activation(matrix(pooled.to(dtype))).float()


def family(checkpoint: Checkpoint) -> Family:
    folder, config = checkpoint.folder, checkpoint.config
    if config.is_encoder_decoder:
        raise LoadError(f"Embedding with {config.model_type}, which has an encoder and a decoder, is not supported.")
    steps, text = _steps(folder), _settings(folder / "sentence_bert_config.json")
    prompts = _settings(folder / "config_sentence_transformers.json")
    prefix = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), "")
    if prefix and any(not _settings(path / "config.json").get("include_prompt", True) for _, path in steps):
        raise LoadError("A pooling that leaves out the default prompt is not supported.")
    card = ScoringCard(prefix, text.get("do_lower_case", False), normalized=bool(steps) and steps[-1][0] == "Normalize")
    return scoring_family(checkpoint, config, "embed", partial(_Embedder, steps), card, text.get("max_seq_length"))
