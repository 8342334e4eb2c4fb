"""Rerankers that are language models, as Qwen3-Reranker is. A pair's score is the logit of "yes" after it."""

from functools import partial

import torch
import transformers
from torch import Tensor

from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.families.scorers import ScorerBackbone, scoring_family
from quartet_server.models.families.sentence_files import modules_after_transformer, read_json, transformer_settings
from quartet_server.models.family import Family
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import ScoringCard


class CausalReranker(ScorerBackbone):
    """`tokens` are the token for a match, and perhaps one for no match, whose logit is subtracted."""

    def __init__(self, tokens: list[int], weights: Weights) -> None:
        config = weights.checkpoint.config
        super().__init__(weights, lambda: transformers.AutoModelForCausalLM.from_config(config), "")
        self._tokens = tokens

    def score(self, ids: Tensor, types: Tensor, mask: Tensor) -> list[Tensor]:
        inputs = torch.arange(len(ids), device=ids.device)

        def last_rows(_: object, arguments: tuple[Tensor]) -> Tensor:
            return arguments[0][inputs, mask.sum(1) - 1][:, None]

        with self.model.get_output_embeddings().register_forward_pre_hook(last_rows):
            logits = self.run(ids, types, mask).logits[:, 0, self._tokens].float()
        return list(logits[:, :1] - logits[:, 1:].sum(1, keepdim=True))


def family(checkpoint: Checkpoint) -> Family:
    modules = modules_after_transformer(checkpoint.folder, "LogitScore")
    settings = read_json(modules[0].folder / "config.json") if len(modules) == 1 else {}
    if settings.get("true_token_id") is None:
        raise LoadError("A language model reranks only with one LogitScore module, which names its true_token_id.")
    tokens = [settings[name] for name in ("true_token_id", "false_token_id") if settings.get(name) is not None]
    card = ScoringCard(labels=["LABEL_0"], multi_label=True)
    most_tokens = transformer_settings(checkpoint.folder).get("max_seq_length")
    return scoring_family(checkpoint, checkpoint.config, "rerank", partial(CausalReranker, tokens), card, most_tokens)
