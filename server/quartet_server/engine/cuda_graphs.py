"""Running a step of plain decoding as a CUDA graph: padded to one of a few shapes, with nothing in it but tensors."""

import torch
from torch import Tensor

from quartet_server.engine.decoder import Decoder, Step
from quartet_server.engine.kvcache.memory import KvCache
from quartet_server.kernels.batch import Batch, FixedBatch, Indices
from quartet_server.kernels.graphs import Graphs, bucket, padded

# Each shape needs a graph of its own, so rows and page tables are rounded up to a few sizes.
ROW_BUCKET_STEP = 16
MAX_ROWS = 256
MIN_TABLE_WIDTH = 16
POWERS_OF_TWO = 1 << 30  # a bucket step that is never reached


def is_replayable(step: Step) -> bool:
    """Tells whether a step is plain decoding: one token for each sequence, no media, and not too many sequences."""
    return step.media is None and len(step.ids) == len(step.keep) == len(step.batch.spans) <= MAX_ROWS


def replay(graphs: Graphs, decoder: Decoder, step: Step, cache: KvCache) -> Tensor:
    """Returns the step's logits from the graph of its padded shape, which is recorded on first use."""
    rows = bucket(len(step.ids), ROW_BUCKET_STEP)
    page_size = cache.spec.page_size

    def forward(ids: Tensor, positions: Tensor, *indices: Tensor) -> Tensor:
        """`indices` are three tensors for self-attention, then three more if there is cross-attention."""
        starts = torch.arange(rows + 1, dtype=torch.int32, device=ids.device)
        batch = FixedBatch((), page_size, Indices(starts, *indices[:3]))
        cross_attention = FixedBatch((), page_size, Indices(starts, *indices[3:])) if indices[3:] else None
        return decoder.forward(Step(ids, positions, batch, keep=starts[:-1], cross_attention=cross_attention), cache)

    indices = _padded_indices(step.batch, rows, writes_kv=True)
    if step.cross_attention:
        indices += _padded_indices(step.cross_attention, rows, writes_kv=False)
    logits = graphs.run(cache, forward, padded(step.ids, rows), padded(step.positions, rows, dim=-1), *indices)
    return logits[: len(step.ids)]


def _padded_indices(batch: Batch, rows: int, writes_kv: bool) -> list[Tensor]:
    """Returns a batch's lengths, page tables and slots. A row of padding sees no token, and is stored nowhere."""
    lengths = torch.from_numpy(batch.lengths)
    tables = torch.from_numpy(batch.tables)
    slots = torch.from_numpy(batch.slots) if writes_kv else torch.empty(0, dtype=torch.int64)
    table_width = max(MIN_TABLE_WIDTH, bucket(tables.shape[1], POWERS_OF_TWO))
    tables = padded(tables, table_width, dim=1)
    return [padded(lengths, rows), padded(tables, rows), padded(slots, rows, -1)]
