"""How large a model's KV pool is, and how much memory a model needs in all."""

import math

from quartet_server.contract.settings import WorkerModel
from quartet_server.wire.rank_messages import KvProfile, ModelProfile, PoolSize

LEAST_CONTEXT = 256
"""No pool holds fewer tokens than this one short request."""
USEFUL_CONTEXT = 4096
"""A pool may pass the low watermark in order to hold this many tokens."""
CPU_PREFIX_TOKENS = 8192
"""By default, the prefix cache on a CPU keeps this many tokens, or one context if that is more."""
CPU_PREFIX_STATES = 8
"""It also keeps this many snapshots of a recurrent state."""


def context_of(kv: KvProfile, pool: PoolSize) -> int:
    """The longest request that both the model and the pool can take, in tokens."""
    own_pages = pool.pages - math.ceil(kv.cross_attention_tokens / kv.page_size)
    return min(kv.context, kv.layout.most_token_pages(own_pages) * kv.page_size)


def pool_bytes(kv: KvProfile | None, pool: PoolSize | None) -> int:
    """The size of a pool on the model's device. The host pages count only if that device is the host."""
    if not (kv and pool):
        return 0
    pages = pool.pages if kv.on_gpu else pool.pages + pool.host_pages
    return kv.page_bytes * pages


def least_pool(kv: KvProfile, model: WorkerModel, under_fill: float, under_hard_watermark: float) -> PoolSize:
    """The smallest pool that the model will run with, given the bytes that are spare under two shares of the budget.

    Unless the spec gives a size, the pool holds as much of one full context as fits under the share that pools fill. If
    that is less than a useful context, it grows toward one, as far as the hard watermark. Every later pool is at least
    this large, so the model's context never changes.
    """
    least_pages = kv.pages_for(min(kv.context, LEAST_CONTEXT))
    host_pages = 0 if kv.cross_attention_tokens else model.host_cache_bytes // kv.replica_page_bytes
    if model.kv_cache_bytes is None:
        host_bytes = pool_bytes(kv, PoolSize(0, host_pages))
        easy_pages = int(under_fill - host_bytes) // kv.page_bytes
        hard_pages = int(under_hard_watermark - host_bytes) // kv.page_bytes
        affordable = max(easy_pages, min(hard_pages, kv.pages_for(USEFUL_CONTEXT)))
        pages = max(least_pages, min(kv.pages_for(kv.context), affordable))
    else:
        pages = model.kv_cache_bytes // kv.replica_page_bytes
        if pages < least_pages:
            least_bytes = least_pages * kv.replica_page_bytes
            raise ValueError(f"kvCache.size is too small for one short request, which needs {least_bytes} bytes.")
    return PoolSize(pages, host_pages, _prefix_pages(kv, model, pages))


def larger_pool(kv: KvProfile, model: WorkerModel, least: PoolSize, extra_bytes: float) -> PoolSize:
    """The least pool with up to `extra_bytes` more, as far as a full batch and the prefix cache could use them."""
    if model.kv_cache_bytes is not None:
        return least
    usable_pages = kv.max_running * kv.pages_for(kv.context) + _prefix_pages(kv, model, 0)
    offered_pages = least.pages + int(extra_bytes // kv.page_bytes)
    pages = max(least.pages, min(usable_pages, offered_pages))
    return PoolSize(pages, least.host_pages, _prefix_pages(kv, model, pages))


def _prefix_pages(kv: KvProfile, model: WorkerModel, pages: int) -> int:
    """How many idle pages the prefix cache may keep, in a pool of `pages`."""
    if kv.cross_attention_tokens:
        return 0
    if model.prefix_cache_bytes is not None:
        return model.prefix_cache_bytes // kv.replica_page_bytes
    if kv.on_gpu or model.kv_cache_bytes:
        return pages
    # On a CPU a page takes memory only once it is used, so idle pages would take what the user never asked to spend.
    windows = kv.layout.rings * math.ceil(CPU_PREFIX_TOKENS / kv.page_size)
    return kv.pages_for(max(CPU_PREFIX_TOKENS, kv.context)) + windows + CPU_PREFIX_STATES * kv.layout.state_pages


def peak_bytes(profile: ModelProfile, least: PoolSize | None, resident: bool = False, others_working: int = 0) -> int:
    """The most memory that a model adds on its way to answering, with its weights unless it is `resident`.

    Steps run one at a time, so only the largest counts, be it this model's or `others_working`. A load runs beside the
    other models' steps.
    """
    answering = pool_bytes(profile.kv, least) + max(profile.working_bytes, others_working)
    if resident:
        return answering
    return profile.weight_bytes + max(profile.loading_bytes + others_working, answering)
