"""Running a step of plain decoding as a CUDA graph: padded to one of a few shapes, with nothing in it but tensors."""

import torch
from torch import Tensor

from quartet_server.engine.decoder import Decoder, Step
from quartet_server.kernels.backend import KvPool
from quartet_server.kernels.batch import Batch, FixedBatch, Indices
from quartet_server.kernels.graphs import Graphs, bucket, padded

ROW_STEP, MOST_ROWS = 16, 256
LEAST_TABLE = 16


def is_replayable(step: Step) -> bool:
    return step.media is None and len(step.ids) == len(step.keep) == len(step.batch.spans) <= MOST_ROWS


def replay(graphs: Graphs, decoder: Decoder, step: Step, pool: KvPool) -> Tensor:
    rows = bucket(len(step.ids), ROW_STEP)

    def forward(ids: Tensor, positions: Tensor, *tables: Tensor) -> Tensor:
        starts = torch.arange(rows + 1, dtype=torch.int32, device=ids.device)
        own, *memory = (
            FixedBatch((), pool.page_size, Indices(starts, *tables[at : at + 3])) for at in range(0, len(tables), 3)
        )
        return decoder.forward(Step(ids, positions, own, starts[:-1], None, *memory), pool)

    tables = [
        tensor
        for batch in (step.batch, step.cross_attention)
        if batch
        for tensor in _padded(batch, rows, batch is step.batch)
    ]
    return graphs.run(pool, forward, padded(step.ids, rows), padded(step.positions, rows, dim=-1), *tables)[
        : len(step.ids)
    ]


def _padded(batch: Batch, rows: int, written: bool) -> list[Tensor]:
    """A row of padding sees no token, and is stored nowhere."""
    lengths, tables = torch.from_numpy(batch.lengths), torch.from_numpy(batch.tables)
    slots = torch.from_numpy(batch.slots) if written else torch.empty(0, dtype=torch.int64)
    width = max(LEAST_TABLE, bucket(tables.shape[1], step=1 << 30))
    return [padded(lengths, rows), padded(padded(tables, width, dim=1), rows), padded(slots, rows, -1)]
