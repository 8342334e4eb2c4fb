"""The embeddings that an encoder pod holds for other pods to pull."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from quartet_server.wire.messages import Embedding


class EmbeddingStore:
    """An embedding is kept while some request holds it. Keys come from content, so requests may share one."""

    def __init__(self) -> None:
        self._embeddings: dict[str, Embedding] = {}
        self._holders: Counter[str] = Counter()

    @property
    def size(self) -> int:
        return sum(len(embedding.tensors) for embedding in self._embeddings.values())

    def get(self, key: str) -> Embedding | None:
        return self._embeddings.get(key)

    @contextlib.contextmanager
    def hold(self, key: str, embedding: Embedding) -> Iterator[None]:
        self._embeddings.setdefault(key, embedding)
        self._holders[key] += 1
        try:
            yield
        finally:
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key], self._embeddings[key]
