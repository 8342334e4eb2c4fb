"""What the models that answer in one pass share: embedding models, rerankers and classifiers."""

import inspect
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from quartet_server.contract.settings import Task
from quartet_server.engine.pooling_runner import Scorer
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.families.sentence_files import frame_of
from quartet_server.models.family import Family, Part
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import Card, ScoringCard

_DEFAULT_CONTEXT = 512  # for a config that does not say
# These model types number their positions from 2, after the padding token's, and so take two tokens fewer.
_POSITIONS_FROM_TWO = ("roberta", "xlm-roberta", "camembert", "mpnet")


class ScorerBackbone:
    """The base of each scorer: transformers' own model, on the backend's matrices."""

    def __init__(self, weights: Weights, build: Callable[[], Any], *prefixes: str) -> None:
        model = weights.load_module(build, *prefixes)
        self.backend = weights.backend
        self.model = model
        self.weight_bytes = tensor_bytes(model)
        self.vocabulary = len(model.get_input_embeddings().weight)
        self.pad_token = getattr(model.config, "pad_token_id", None) or 0
        self._takes_token_types = (
            "token_type_ids" in inspect.signature(model.forward).parameters
            and getattr(model.config, "type_vocab_size", 0) > 1
        )

    def run(self, ids: Tensor, types: Tensor, mask: Tensor) -> Any:
        """Returns transformers' output for token ids, their types and their mask, each [inputs, tokens]."""
        token_types = {"token_type_ids": types} if self._takes_token_types else {}
        return self.model(input_ids=ids, attention_mask=mask, **token_types)


def scoring_family(
    checkpoint: Checkpoint,
    config: Any,
    task: Task,
    load: Callable[[Weights], Scorer],
    scoring: ScoringCard,
    max_tokens: int | None = None,
) -> Family:
    """Describes a model that is only a scorer. `max_tokens` overrides the limits of its config and its tokenizer."""
    config.use_cache = False
    positions = getattr(config, "max_position_embeddings", _DEFAULT_CONTEXT)
    if config.model_type in _POSITIONS_FROM_TWO:
        positions -= 2

    def build_card(fingerprint: str, context: int) -> Card:
        tokenizer = load_tokenizer(checkpoint)
        context = min(context, max_tokens or min(positions, tokenizer.model_max_length))
        sized = replace(scoring, width=len(scoring.labels) or config.hidden_size)
        frame = frame_of(checkpoint.folder, tokenizer, ("query", "document") if task == "rerank" else ("user",))
        if frame:  # which holds the default prompt
            sized = replace(sized, frame=frame, prefix="")
        return Card(fingerprint, task, context, tokenizer.backend_tokenizer.to_str(), scoring=sized)

    scorer = Part(
        prefixes=("",),
        tensor_parallel_sizes=[1],
        load=load,
        width=config.hidden_size,
        working_rows=max_tokens or positions,
    )
    return Family(encoders={}, decoder=None, card=build_card, scorer=scorer)
