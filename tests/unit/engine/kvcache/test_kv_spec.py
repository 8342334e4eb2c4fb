"""How a model's cache is laid out in pages, on each rank."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.kvcache.spec import CacheShape, KvKind, KvSpec
from quartet_server.kernels.backend import KvShape


@pytest.mark.parametrize(("ranks", "heads_held"), [(1, [[0, 1]]), (2, [[0], [1]]), (4, [[0], [0], [1], [1]])])
def test_the_sizes_agree_with_the_heads_that_each_rank_holds(ranks, heads_held):
    shape = CacheShape.of(KvShape(layers=3, heads=2, head_size=5))
    (kind,) = shape.kinds
    spec = KvSpec(shape, torch.float16, page_size=7, ranks=ranks, step_tokens=100)
    head_bytes = 2 * 3 * 5 * 2  # keys and values, layers, head size, float16
    assert [[0, 1][TensorParallelGroup(rank, ranks).kv_cut(2)] for rank in range(ranks)] == heads_held
    assert spec.rank_shape(kind) == KvShape(3, len(heads_held[0]), 5)
    assert [list(range(*spec.held_heads(rank)[0])) for rank in range(ranks)] == heads_held
    assert spec.token_bytes == 2 * head_bytes
    assert spec.replica_page_bytes == 7 * head_bytes * sum(len(heads) for heads in heads_held)


SHAPES = st.builds(KvShape, st.integers(1, 30), st.sampled_from([1, 2, 8]), st.sampled_from([16, 256]), st.booleans())
KINDS = st.builds(KvKind, SHAPES, st.sampled_from([None, 20, 1024]), st.booleans())
CACHES = st.builds(CacheShape, st.lists(KINDS, max_size=3).map(tuple), st.sampled_from([0, 5, 1 << 20]))


@given(CACHES.filter(lambda cache: cache.kinds or cache.state_size), st.sampled_from([1, 2]), st.integers(1, 3000))
def test_every_layer_has_one_place_and_no_page_overflows(cache, ranks, token_pages):
    spec = KvSpec(cache, torch.float16, page_size=32, ranks=ranks, step_tokens=100)
    for index, kind in enumerate(cache.kinds):
        segments = [segment for segment in spec.segments if segment.kind == index]
        layers = [segment.first_layer + layer for segment in segments for layer in range(segment.shape.layers)]
        assert layers == list(range(kind.shape.layers))
    layout = spec.layout
    for table in range(layout.grows + layout.rings):
        size = sum(segment.shape.size for segment in spec.segments if segment.table == table)
        assert 0 < size * 32 * 2 <= spec.page_bytes
    assert layout.state_pages * spec.page_bytes >= 4 * cache.state_size

    pages = layout.pages(token_pages)
    assert layout.most_token_pages(pages) >= token_pages
    assert layout.most_token_pages(pages - 1) < token_pages


def test_a_long_context_holds_what_its_layers_need():
    """These are Gemma 3 27B's layers, and Qwen3.5-27B's."""

    def held_over_needed(cache, needed):
        spec = KvSpec(cache, torch.float16, page_size=32, ranks=1, step_tokens=288)
        return spec.layout.pages(32_000 // 32) * spec.page_bytes / needed

    layer_bytes = 2 * 16 * 128 * 2
    gemma = CacheShape((KvKind(KvShape(52, 16, 128), window=1024), KvKind(KvShape(10, 16, 128))))
    assert 1 <= held_over_needed(gemma, layer_bytes * (52 * 1024 + 10 * 32_000)) < 1.1
    qwen = CacheShape((KvKind(KvShape(16, 4, 256)),), state_size=39_714_816)
    assert 1 <= held_over_needed(qwen, 16 * 2 * 4 * 256 * 2 * 32_000 + 4 * 39_714_816) < 1.01
