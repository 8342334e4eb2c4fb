"""GLiClass, in its one-encoder form: the caller's labels are in the input, and one pass scores them all."""

from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.activations import ACT2FN

from quartet_server.kernels.backend import Matrix, tensor_bytes
from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.families.scorers import Backbone, scoring_family
from quartet_server.models.family import Family
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import ScoringCard

LONGEST = 1024  # as in its makers' pipeline

# The values that are supported. The first is what an absent option means.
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
_SCORERS = {
    "simple": [],
    "mlp": ["mlp.0", "mlp.2", "mlp.4"],
    "weighted-dot": ["proj_text", "proj_label", "out_mlp.0", "out_mlp.3"],
}


class _Scorer(Backbone):
    def __init__(self, encoder: Any, options: dict[str, Any], weights: Weights) -> None:
        checkpoint, self._options = weights.checkpoint, options
        super().__init__(weights, lambda: transformers.AutoModel.from_config(encoder), "model.encoder_model.")

        def matrix(name: str) -> Matrix:
            return self.backend.matrix(
                checkpoint.projection(f"model.{name}", *checkpoint.shape(f"model.{name}.weight"))
            )

        activation = ACT2FN[checkpoint.config.projector_hidden_act]
        self._text, self._label = (
            nn.Sequential(matrix(f"{name}_projector.linear_1"), activation, matrix(f"{name}_projector.linear_2"))
            for name in ("text", "classes")
        )
        self._head = [matrix(f"scorer.{name}") for name in _SCORERS[options["scorer_type"]]]
        self._scale = float(checkpoint.tensor("model.logit_scale")) if options["normalize_features"] else 1.0
        self._label_token, self._text_token = checkpoint.config.class_token_index, checkpoint.config.text_token_index
        self.weight_bytes += tensor_bytes(self._text, self._label, *self._head)

    def score(self, ids: Tensor, types: Tensor, mask: Tensor) -> list[Tensor]:
        hidden = self.run(ids, torch.zeros_like(types), mask).last_hidden_state
        inputs = zip(ids, hidden, mask.sum(1).tolist(), strict=True)
        return [self._logits(tokens[:length], rows[:length]) for tokens, rows, length in inputs]

    def _logits(self, ids: Tensor, rows: Tensor) -> Tensor:
        options = self._options
        labels = self._label(rows[(ids == self._label_token).nonzero()[:, 0] + (not options["embed_class_token"])])
        own = rows[int((ids == self._text_token).int().argmax()) :] if options["extract_text_features"] else rows
        text = self._text(own[:1] if options["pooling_strategy"] == "first" else own.sum(0, keepdim=True) / len(rows))
        if options["normalize_features"]:
            text, labels = (it / (it.norm(dim=1, keepdim=True) + 1e-8) for it in (text, labels))
        return self._scale * self._compare(text.expand_as(labels), labels)

    def _compare(self, text: Tensor, labels: Tensor) -> Tensor:
        if not (head := self._head):
            return (text * labels).sum(1)
        if self._options["scorer_type"] == "weighted-dot":
            (text, text_factor), (labels, label_factor) = head[0](text).chunk(2, 1), head[1](labels).chunk(2, 1)
            joined, head = torch.cat([text, labels, text_factor * label_factor], 1), head[2:]
        else:
            joined = torch.cat([text, labels], 1)
        for layer in head[:-1]:
            joined = layer(joined).relu()
        logits: Tensor = head[-1](joined)[:, 0]
        return logits


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    options = {name: getattr(config, name, values[0]) for name, values in _OPTIONS.items()}
    for name, value in options.items():
        if value not in _OPTIONS[name]:
            raise LoadError(f"GLiClass with {name}: {value} is not supported.")
    encoder = transformers.AutoConfig.for_model(**{"model_type": "deberta-v2", **config.encoder_config})
    encoder.vocab_size = config.vocab_size
    card = ScoringCard(
        multi_label=True, label_marks=("<<LABEL>>", "<<SEP>>"), labels_first=bool(options["prompt_first"])
    )
    unbounded = getattr(encoder, "position_biased_input", True) is False  # DeBERTa's positions are then only relative
    longest = LONGEST if unbounded else min(LONGEST, encoder.max_position_embeddings)
    return scoring_family(checkpoint, encoder, "classify", partial(_Scorer, encoder, options), card, longest)
