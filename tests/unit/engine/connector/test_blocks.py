"""The layout of a hand-off, for any cache and any two numbers of ranks."""

from collections import Counter
from itertools import product

import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.engine.connector.blocks import KvBlock, block_bytes, describe, plan_blocks, plan_fetches
from quartet_server.engine.kvcache.spec import CacheShape, KvKind, KvSpec
from quartet_server.kernels.backend import KvShape
from quartet_server.wire.messages import KvOffer

RANKS = st.sampled_from([1, 2, 4, 8])
SHAPES = st.builds(KvShape, st.integers(1, 3), st.sampled_from([1, 2, 8]), st.sampled_from([4, 32]), st.booleans())
KINDS = st.builds(KvKind, SHAPES, st.sampled_from([None, 40]), st.booleans())
CACHES = st.builds(CacheShape, st.lists(KINDS, min_size=1, max_size=3).map(tuple), st.sampled_from([0, 3000]))


@given(CACHES, RANKS, RANKS, st.integers(0, 5), st.integers(1, 150), st.sampled_from([4 << 10, 1 << 20]), st.data())
def test_a_rank_gets_each_of_its_numbers_once_from_a_rank_that_holds_it(
    shape, senders, receivers, skip, new, most, data
):
    sending, receiving = (KvSpec(shape, torch.float16, 16, ranks, 64) for ranks in (senders, receivers))
    start = 16 * skip
    window_start = sending.layout.window_start(start + new, 16)
    held = [sending.held_heads(rank) for rank in range(senders)]
    offer = KvOffer("", "", describe(shape), start, start + new, window_start, "torch.float16", held, most, 0)
    rank = data.draw(st.integers(0, receivers - 1))
    wanted = receiving.held_heads(rank)
    fetches = plan_fetches(offer, wanted, bool(shape.state_size), rank)

    arrived = Counter()
    state = []
    for fetch in fetches:
        blocks = list(plan_blocks(shape, offer, fetch))
        assert all(block_bytes(block) <= most for block in blocks)
        assert sorted(blocks, key=lambda block: block.tokens.stop) == blocks
        for block in blocks:
            if isinstance(block, KvBlock):
                heads = range(*fetch.heads[block.kind])
                assert set(heads) <= set(range(*held[fetch.rank][block.kind]))
                arrived.update(product([block.kind], block.layers, block.tokens, heads))
            else:
                state += range(block.start, block.start + block.shape[0])

    expected = Counter()
    for index, kind in enumerate(shape.kinds):
        tokens = range(max(start, window_start if kind.window else 0), start + new)
        expected.update(product([index], range(kind.shape.layers), tokens, range(*wanted[index])))
    assert arrived == expected
    assert state == list(range(shape.state_size))
    assert rank or fetches[0].rank == 0  # so prefill's leader can tell whether decode still reads
