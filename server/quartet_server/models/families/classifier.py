"""Sequence classifiers. One with a single output is a reranker, and one that knows entailment takes any labels."""

import transformers
from torch import Tensor

from quartet_server.contract.settings import Task
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.families.scorers import ScorerBackbone, scoring_family
from quartet_server.models.family import Family
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import ScoringCard


class SequenceClassifier(ScorerBackbone):
    """transformers' model for sequence classification. An input's score is its logits, one for each label."""

    def __init__(self, weights: Weights) -> None:
        config = weights.checkpoint.config
        super().__init__(weights, lambda: transformers.AutoModelForSequenceClassification.from_config(config), "")

    def score(self, ids: Tensor, types: Tensor, mask: Tensor) -> list[Tensor]:
        return list(self.run(ids, types, mask).logits)


def family(checkpoint: Checkpoint, task: Task) -> Family:
    config = checkpoint.config
    if task == "rerank" and config.num_labels > 2:
        raise LoadError(f"A reranker has one output or two, and this model has {config.num_labels}.")
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = config.eos_token_id  # a decoder finds its last token by it
    labels = [config.id2label[index] for index in range(config.num_labels)]
    multi_label = config.problem_type == "multi_label_classification" or config.num_labels == 1
    card = ScoringCard(labels=labels, multi_label=multi_label)
    return scoring_family(checkpoint, config, task, SequenceClassifier, card)
