"""A rank's share of the KV cache."""

import pytest
import torch

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.kvcache.spec import KvSpec
from quartet_server.kernels.backend import KvShape


@pytest.mark.parametrize(("ranks", "heads_held"), [(1, [[0, 1]]), (2, [[0], [1]]), (4, [[0], [0], [1], [1]])])
def test_the_sizes_agree_with_the_heads_that_each_rank_holds(ranks, heads_held):
    spec = KvSpec(KvShape(layers=3, heads=2, head_size=5), torch.float16, page_size=7, ranks=ranks)
    head_bytes = 2 * 3 * 5 * 2  # keys and values, layers, head size, float16
    assert [[0, 1][TensorParallelGroup(rank, ranks).kv_cut(2)] for rank in range(ranks)] == heads_held
    assert spec.rank_shape == KvShape(3, len(heads_held[0]), 5)
    assert spec.ranks_per_head == sum(0 in heads for heads in heads_held)
    assert spec.token_bytes == 2 * head_bytes
    assert spec.replica_page_bytes == 7 * head_bytes * sum(len(heads) for heads in heads_held)
