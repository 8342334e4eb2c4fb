"""Compiling a decoder's kernels and recording its graphs before any request comes, one pass at a time."""

import math
from collections import deque

from quartet_server.engine.cuda_graphs import GraphShape, graph_shapes
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.kernels import sampling


class WarmUp:
    """A prompt's step comes first, so that a model which cannot run at all fails at once."""

    def __init__(self, model: ModelRunner, most_rows: int, context: int) -> None:
        self._model = model
        self._passes: deque[GraphShape | None] = deque()
        if model.can_warm_up:
            most_pages = math.ceil(context / model.page_size) if model.kv_spec.shape.kinds else 1
            self._passes += [None, *graph_shapes(most_rows, most_pages)]

    def advance(self) -> bool:
        """Runs the next pass, if there is one, and returns whether any is left."""
        if self._passes:
            logits = self._model.warm_up(self._passes.popleft())
            if logits is None:  # the model runs without graphs
                self._passes.clear()
            else:
                sampling.sample(logits.float(), [sampling.SamplingParams(1.0, 40, 0.9)] * len(logits))
        return bool(self._passes)
