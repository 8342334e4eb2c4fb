"""The modules that follow a transformer. Each changes the features of one input, and computes in float32.

The features and the modules' tensors have the names that sentence-transformers gives them.
"""

from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from quartet_server.models.errors import LoadError
from quartet_server.models.failures import NEEDS_REMOTE_CODE
from quartet_server.models.sentence.pipeline import Module
from quartet_server.storage.safetensors_format import SINGLE_FILE

Features = dict[str, Any]
"""What is known of one input so far, without padding."""

IDS = "input_ids"
PROMPT_LENGTH = "prompt_length"
TOKENS = "token_embeddings"
LAYERS = "all_layer_embeddings"
TOKEN_WEIGHT = "token_weights_sum"
SENTENCE = "sentence_embedding"
CAUSAL_LOGITS = "causal_logits"
SCORES = "scores"

# Older files set `pooling_mode_<flag>` in place of naming the modes.
_FLAG_BY_POOLING_MODE = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


class Pooling(nn.Module):
    """Reduces the tokens to one vector in each of its modes, and concatenates those."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        flagged = [mode for mode, flag in _FLAG_BY_POOLING_MODE.items() if settings.get(f"pooling_mode_{flag}")]
        modes = settings.get("pooling_mode") or flagged or "mean"
        self._modes = [modes] if isinstance(modes, str) else modes
        self.skips_prompt = not settings.get("include_prompt", True)

    def forward(self, features: Features) -> None:
        start = features[PROMPT_LENGTH] if self.skips_prompt else 0
        rows = features[TOKENS][start:].float()
        features[SENTENCE] = torch.cat([_pool(mode, rows, start, features.get(TOKEN_WEIGHT)) for mode in self._modes])


def _pool(mode: str, rows: Tensor, start: int, total_weight: Tensor | None) -> Tensor:
    """`start` is the first row's position. `total_weight` replaces the divisor, if the rows have been weighted."""
    count = len(rows) if total_weight is None else total_weight.clamp(min=1e-9)
    match mode:
        case "cls":
            return rows[0]
        case "lasttoken":
            return rows[-1]
        case "max":
            return rows.amax(0)
        case "mean":
            return rows.sum(0) / count
        case "mean_sqrt_len_tokens":
            pooled: Tensor = rows.sum(0) / count**0.5
            return pooled
        case "weightedmean":
            weights = torch.arange(start + 1, start + len(rows) + 1).to(rows)
            return weights @ rows / (weights.sum() if total_weight is None else count)
    raise LoadError(f'Its pooling mode "{mode}" is not one of {", ".join(_FLAG_BY_POOLING_MODE)}.')


class _Mapping(nn.Module):
    """A module that makes one feature from another. Its settings may name them."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.source = settings.get("module_input_name", SENTENCE)
        self.target = settings.get("module_output_name") or self.source


class Dense(_Mapping):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        inputs = settings["in_features"]
        outputs = settings["out_features"]
        self.linear = nn.Linear(inputs, outputs, settings.get("bias", True))
        self.activation_function = _activation(settings.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, features: Features) -> None:
        inputs = features[self.source].float()
        outputs = self.activation_function(self.linear(inputs)[None])[0]  # an activation may count on a batch
        features[self.target] = outputs if self.residual is None else outputs + self.residual(inputs)


def _activation(class_path: str) -> nn.Module:
    activation_class = getattr(nn, class_path.rpartition(".")[2], None)
    if not class_path.startswith("torch.") or activation_class is None:
        raise LoadError(f"A Dense module's activation is {class_path}, which is not in torch.nn. {NEEDS_REMOTE_CODE}")
    activation: nn.Module = activation_class()
    return activation


class Normalize(_Mapping):
    def forward(self, features: Features) -> None:
        if self.source in features:
            features[self.target] = nn.functional.normalize(features[self.source].float(), dim=-1)


class LayerNorm(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(settings["dimension"])

    def forward(self, features: Features) -> None:
        features[SENTENCE] = self.norm(features[SENTENCE].float())


class WeightedLayerPooling(nn.Module):
    """Averages the transformer's layers. As in the library, it does so only if the config has them put out."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self._first = settings.get("layer_start", 4)
        self.layer_weights = nn.Parameter(torch.empty(settings.get("num_hidden_layers", 12) + 1 - self._first))

    def forward(self, features: Features) -> None:
        if LAYERS in features:
            layers = torch.stack(features[LAYERS][self._first :], dim=-1).float()
            features[TOKENS] = layers @ self.layer_weights / self.layer_weights.sum()


class WordWeights(nn.Module):
    """Multiplies each token's embedding by its weight. The library takes the weights from the settings alone."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        by_word = settings["word_weights"]
        unknown = settings.get("unknown_word_weight", 1)
        weights = [by_word.get(word, by_word.get(word.lower(), unknown)) for word in settings["vocab"]]
        self.weights = nn.Buffer(torch.tensor(weights, dtype=torch.float32, device="cpu"), persistent=False)

    def forward(self, features: Features) -> None:
        weights = self.weights[features[IDS]]
        features[TOKENS] = features[TOKENS] * weights[:, None]
        features[TOKEN_WEIGHT] = weights.sum()


class CNN(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        inputs = settings.get("in_embedding_dimension") or settings["in_word_embedding_dimension"]
        sizes = settings["kernel_sizes"]
        strides = settings.get("stride_sizes") or [1] * len(sizes)
        self.convs = nn.ModuleList(
            nn.Conv1d(inputs, settings["out_channels"], size, stride, padding=(size - 1) // 2)
            for size, stride in zip(sizes, strides, strict=True)
        )

    def forward(self, features: Features) -> None:
        features[TOKENS] = torch.cat([convolve(features[TOKENS].float().T) for convolve in self.convs]).T


class LogitScore(nn.Module):
    """Scores a pair by a language model's logit for "yes", less that for "no" if it has one."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self._source = settings.get("module_input_name", CAUSAL_LOGITS)
        self._yes = settings["true_token_id"]
        self._no = settings.get("false_token_id")

    def forward(self, features: Features) -> None:
        logits = features[self._source][-1].float()
        features[SCORES] = (logits[self._yes] - (0 if self._no is None else logits[self._no]))[None]


_HEADS: dict[str, Callable[[dict[str, Any]], nn.Module]] = {
    **{
        head.__name__: head
        for head in (Pooling, Dense, Normalize, LayerNorm, WeightedLayerPooling, WordWeights, CNN, LogitScore)
    },
    "Dropout": nn.Identity,
}


def load_head(module: Module) -> nn.Module:
    """Builds a module and reads its weights, which are among a model's small files."""
    if module.kind not in _HEADS:
        raise LoadError(
            f"The sentence-transformers module {module.kind} is not supported. "
            f"After its first module, a model may have {', '.join(_HEADS)}."
        )
    settings = module.settings("cnn_config.json" if module.kind == "CNN" else "config.json")
    if not settings and module.kind not in ("Normalize", "Dropout"):
        raise LoadError(f"The config of its {module.kind} module is missing from {module.folder}.")
    file = module.folder / SINGLE_FILE
    try:
        with torch.device("meta"):
            head = _HEADS[module.kind](settings)
        if head.state_dict():
            if not file.is_file():
                raise LoadError(f"There is no {SINGLE_FILE} in {module.folder}. Other formats are not loaded.")
            tensors = safetensors.torch.load(file.read_bytes())
            head.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)
    except (KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise LoadError(f"The files in {module.folder} do not make a {module.kind} module: {error}") from error
    return head.eval().requires_grad_(False)
