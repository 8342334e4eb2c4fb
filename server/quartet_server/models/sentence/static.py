"""The module that averages a table's rows for a text's tokens, as Model2Vec's models do."""

from functools import cached_property
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.family import HeldTensor
from quartet_server.models.sentence.heads import SENTENCE, Features
from quartet_server.models.weights import Weights

MOST_TOKENS = 32_768
"""The model has no limit of its own, unless its tokenizer has."""

_LIBRARY_TABLE = "embedding.weight"
_MODEL2VEC_TABLE = "embeddings"


class StaticEmbedding:
    """A StaticEmbedding module, as its small files describe it."""

    prefixes = ("",)
    notes = ()
    pad_token = 0

    def __init__(self, checkpoint: Checkpoint) -> None:
        if not (checkpoint.folder / "tokenizer.json").is_file():
            raise LoadError(f"There is no tokenizer.json in {checkpoint.folder}.")
        self.checkpoint = checkpoint
        self._table = _MODEL2VEC_TABLE if checkpoint.names(_MODEL2VEC_TABLE) else _LIBRARY_TABLE
        self.vocabulary, self.width = checkpoint.shape(self._table) if checkpoint.knows_names else (0, 0)
        if checkpoint.names("mapping"):  # Model2Vec lets several tokens share a row
            (self.vocabulary,) = checkpoint.shape("mapping")
        self.held = [HeldTensor(self._table, self.vocabulary * self.width, False)]
        self.sample_features = {SENTENCE: torch.zeros(self.width)} if checkpoint.knows_names else {}

    @cached_property
    def tokenizer(self) -> Any:
        return Tokenizer.from_file(str(self.checkpoint.folder / "tokenizer.json"))

    def load(self, weights: Weights) -> "LoadedTable":
        checkpoint = self.checkpoint
        table = checkpoint.tensor(self._table, *checkpoint.shape(self._table))
        if "mapping" in checkpoint:
            table = table[checkpoint.tensor("mapping", self.vocabulary).long()]
        if "weights" in checkpoint:
            table = table.float() * checkpoint.tensor("weights", self.vocabulary)[:, None]
        return LoadedTable(table.to(weights.backend.device, weights.backend.dtype, copy=True))


class LoadedTable:
    def __init__(self, table: Tensor) -> None:
        self.weight_bytes = table.nbytes
        self._table = table

    def __call__(self, ids: Tensor, types: Tensor, mask: Tensor) -> list[Features]:
        lengths = mask.sum(1)
        means = torch.nn.functional.embedding_bag(ids[mask.bool()], self._table, lengths.cumsum(0) - lengths)
        return [{SENTENCE: mean} for mean in means]
