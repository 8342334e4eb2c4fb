"""GLiClass, in its one-encoder form: the caller's labels are in the input, and one pass scores them all."""

from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.activations import ACT2FN

from quartet_server.kernels.backend import Matrix, tensor_bytes
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.family import Family, Part
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import Card, ScoringCard

_MAX_TOKENS = 1024  # as in its makers' pipeline

# The values that are supported for each option of config.json. The first is what an absent option means.
_OPTIONS: dict[str, tuple[object, ...]] = {
    "architecture_type": ("uni-encoder",),
    "scorer_type": ("simple", "mlp", "weighted-dot"),
    "pooling_strategy": ("first", "avg"),
    "class_token_pooling": ("first",),
    "encoder_layer_id": (-1,),
    **dict.fromkeys(("use_lstm", "squeeze_layers", "use_segment_embeddings", "use_calibrator"), (False,)),
    **dict.fromkeys(("use_embedding_projection", "multimodal"), (False, None)),
    **dict.fromkeys(("normalize_features", "extract_text_features", "prompt_first"), (False, True)),
    "embed_class_token": (True, False),
}
# The linear layers of each `scorer_type`, in the order that they are used.
_SCORER_LAYERS = {
    "simple": [],
    "mlp": ["mlp.0", "mlp.2", "mlp.4"],
    "weighted-dot": ["proj_text", "proj_label", "out_mlp.0", "out_mlp.3"],
}


class GLiClassScorer:
    """An encoder, and a head that compares the pooled text with each label. An input's score has a logit per label."""

    def __init__(self, encoder_config: Any, options: dict[str, Any], weights: Weights) -> None:
        encoder = weights.load_module(
            lambda: transformers.AutoModel.from_config(encoder_config), "model.encoder_model."
        )
        self.backend = weights.backend
        self.vocabulary = len(encoder.get_input_embeddings().weight)
        self.pad_token = getattr(encoder_config, "pad_token_id", None) or 0
        self._encoder = encoder
        checkpoint = weights.checkpoint
        config = checkpoint.config

        def load_linear(name: str) -> Matrix:
            shape = checkpoint.shape(f"model.{name}.weight")
            return self.backend.matrix(checkpoint.projection(f"model.{name}", *shape))

        def load_projector(name: str) -> nn.Module:
            activation = ACT2FN[config.projector_hidden_act]
            return nn.Sequential(load_linear(f"{name}.linear_1"), activation, load_linear(f"{name}.linear_2"))

        self._options = options
        self._text_projector = load_projector("text_projector")
        self._label_projector = load_projector("classes_projector")
        self._scorer_layers = [load_linear(f"scorer.{name}") for name in _SCORER_LAYERS[options["scorer_type"]]]
        self._logit_scale = float(checkpoint.tensor("model.logit_scale")) if options["normalize_features"] else 1.0
        self._label_token = config.class_token_index
        self._text_token = config.text_token_index
        self.weight_bytes = tensor_bytes(encoder, self._text_projector, self._label_projector, *self._scorer_layers)

    def score(self, ids: Tensor, types: Tensor, mask: Tensor, route: str = "", prompt_tokens: int = 0) -> list[Tensor]:
        hidden = self._encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        inputs = zip(ids, hidden, mask.sum(1).tolist(), strict=True)
        return [self._label_logits(tokens[:length], rows[:length]) for tokens, rows, length in inputs]

    def _label_logits(self, ids: Tensor, hidden: Tensor) -> Tensor:
        """Scores one input, from its token ids, [tokens], and their hidden states, [tokens, width]."""
        label_positions = (ids == self._label_token).nonzero()[:, 0]
        if not self._options["embed_class_token"]:  # a label's first token stands for it, and not the token before
            label_positions = label_positions + 1
        labels = self._label_projector(hidden[label_positions])
        text = self._text_projector(self._pool_text(ids, hidden))
        if self._options["normalize_features"]:
            text = _unit_length(text)
            labels = _unit_length(labels)
        return self._logit_scale * self._compare(text.expand_as(labels), labels)

    def _pool_text(self, ids: Tensor, hidden: Tensor) -> Tensor:
        """Returns the one row, [1, width], that stands for the text."""
        text_start = int((ids == self._text_token).int().argmax()) if self._options["extract_text_features"] else 0
        text_rows = hidden[text_start:]
        if self._options["pooling_strategy"] == "first":
            return text_rows[:1]
        return text_rows.sum(0, keepdim=True) / len(hidden)  # over the whole input's length, not the text's

    def _compare(self, text: Tensor, labels: Tensor) -> Tensor:
        """Returns a logit for each pair of rows. Both arguments are [labels, width]."""
        layers = self._scorer_layers
        if not layers:
            return (text * labels).sum(1)
        if self._options["scorer_type"] == "weighted-dot":
            project_text, project_labels, *layers = layers
            text, text_factor = project_text(text).chunk(2, 1)
            labels, label_factor = project_labels(labels).chunk(2, 1)
            features = torch.cat([text, labels, text_factor * label_factor], 1)
        else:
            features = torch.cat([text, labels], 1)
        for layer in layers[:-1]:
            features = layer(features).relu()
        logits: Tensor = layers[-1](features)[:, 0]
        return logits


def _unit_length(rows: Tensor) -> Tensor:
    lengths: Tensor = rows.norm(dim=1, keepdim=True)
    return rows / (lengths + 1e-8)


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    options = {name: getattr(config, name, values[0]) for name, values in _OPTIONS.items()}
    for name, value in options.items():
        if value not in _OPTIONS[name]:
            raise LoadError(f"GLiClass with {name}: {value} is not supported.")
    encoder_config = transformers.AutoConfig.for_model(**{"model_type": "deberta-v2", **config.encoder_config})
    encoder_config.vocab_size = config.vocab_size
    encoder_config.use_cache = False
    width = encoder_config.hidden_size
    scoring = ScoringCard(
        multi_label=True, label_marks=("<<LABEL>>", "<<SEP>>"), labels_first=bool(options["prompt_first"]), width=width
    )
    only_relative_positions = getattr(encoder_config, "position_biased_input", True) is False  # a DeBERTa option
    max_tokens = _MAX_TOKENS if only_relative_positions else min(_MAX_TOKENS, encoder_config.max_position_embeddings)

    def build_card(fingerprint: str, context: int) -> Card:
        tokenizer = load_tokenizer(checkpoint).backend_tokenizer.to_str()
        return Card(fingerprint, "classify", min(context, max_tokens), tokenizer, scoring=scoring)

    load = partial(GLiClassScorer, encoder_config, options)
    scorer = Part(prefixes=("",), tensor_parallel_sizes=[1], load=load, width=width, working_rows=max_tokens)
    return Family(encoders={}, decoder=None, card=build_card, scorer=scorer)
