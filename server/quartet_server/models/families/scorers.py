"""What the models that answer in one pass have in common."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from quartet_server.contract.settings import Task
from quartet_server.engine.pooling_runner import Scorer
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.family import Family, Part
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import Card, ScoringCard

USUAL_CONTEXT = 512
_AFTER_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")  # their positions begin at 2


class Backbone:
    """transformers' own model, on the backend's matrices."""

    def __init__(self, weights: Weights, build: Callable[[], Any], *prefixes: str) -> None:
        self.backend = weights.backend
        self.model = model = weights.module(build, *prefixes)
        self.weight_bytes = tensor_bytes(model)
        self.vocabulary = len(model.get_input_embeddings().weight)
        self.pad_token = getattr(model.config, "pad_token_id", None) or 0
        self._typed = "token_type_ids" in inspect.signature(model.forward).parameters
        self._typed &= getattr(model.config, "type_vocab_size", 0) > 1

    def run(self, ids: Tensor, types: Tensor, mask: Tensor) -> Any:
        return self.model(input_ids=ids, attention_mask=mask, **({"token_type_ids": types} if self._typed else {}))


def scoring_family(
    checkpoint: Checkpoint,
    config: Any,
    task: Task,
    load: Callable[[Weights], Scorer],
    scoring: ScoringCard,
    longest: int | None = None,
) -> Family:
    config.use_cache = False

    positions = getattr(config, "max_position_embeddings", USUAL_CONTEXT) - 2 * (config.model_type in _AFTER_PADDING)

    def card(fingerprint: str, context: int) -> Card:
        tokenizer = load_tokenizer(checkpoint)
        context = min(context, longest or min(positions, tokenizer.model_max_length))
        return Card(fingerprint, task, context, tokenizer.backend_tokenizer.to_str(), scoring=scoring)

    return Family({}, None, card, scorer=Part(("",), [1], load, config.hidden_size, longest or positions))
