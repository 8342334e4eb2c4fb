"""How large a model's KV pool is, and what a model needs in all."""

import math
from dataclasses import dataclass

from quartet_server.contract.settings import WorkerModel
from quartet_server.wire.rank_messages import KvProfile, ModelProfile, PoolSize

LEAST_CONTEXT = 256
USEFUL_CONTEXT = 4096
CPU_PREFIX_TOKENS = 8192


@dataclass(frozen=True)
class Room:
    budget: int
    used: int


def pages_for(kv: KvProfile, tokens: int) -> int:
    return math.ceil(tokens / kv.page_size) + math.ceil(kv.cross_attention_tokens / kv.page_size)


def context_of(kv: KvProfile, pool: PoolSize) -> int:
    return min(kv.context, (pool.pages - pages_for(kv, 0)) * kv.page_size)


def pool_bytes(kv: KvProfile | None, pool: PoolSize | None) -> int:
    """On the model's device."""
    return kv.page_bytes * (pool.pages + (0 if kv.on_gpu else pool.host_pages)) if kv and pool else 0


def least_pool(kv: KvProfile, model: WorkerModel, spare: float, at_a_pinch: float) -> PoolSize:
    """One full context if `spare` bytes hold it, and otherwise a useful one if `at_a_pinch` do.

    Every later pool is at least this, so the context never changes.
    """
    short = pages_for(kv, min(kv.context, LEAST_CONTEXT))
    host_pages = 0 if kv.cross_attention_tokens else model.host_cache_bytes // kv.group_page_bytes
    if model.kv_cache_bytes is None:
        fit, pinched = (
            int(it - pool_bytes(kv, PoolSize(0, host_pages))) // kv.page_bytes for it in (spare, at_a_pinch)
        )
        pages = max(short, min(pages_for(kv, kv.context), max(fit, min(pinched, pages_for(kv, USEFUL_CONTEXT)))))
    elif (pages := model.kv_cache_bytes // kv.group_page_bytes) < short:
        raise ValueError(
            f"kvCache.size is too small for one short request, which needs {short * kv.group_page_bytes} bytes."
        )
    return PoolSize(pages, host_pages, _prefix_pages(kv, model, pages))


def larger_pool(kv: KvProfile, model: WorkerModel, least: PoolSize, more: float) -> PoolSize:
    """With up to `more` bytes besides, as far as they can be used."""
    if model.kv_cache_bytes is not None:
        return least
    most = kv.running * pages_for(kv, kv.context) + _prefix_pages(kv, model, 0)
    pages = max(least.pages, min(most, least.pages + int(more // kv.page_bytes)))
    return PoolSize(pages, least.host_pages, _prefix_pages(kv, model, pages))


def _prefix_pages(kv: KvProfile, model: WorkerModel, pages: int) -> int:
    """On the CPU, idle pages would otherwise take memory that the user never asked to spend."""
    if kv.cross_attention_tokens:
        return 0
    if model.prefix_cache_bytes is not None:
        return model.prefix_cache_bytes // kv.group_page_bytes
    return pages if kv.on_gpu or model.kv_cache_bytes else pages_for(kv, max(CPU_PREFIX_TOKENS, kv.context))


def peak_bytes(profile: ModelProfile, least: PoolSize | None, resident: bool = False, others_working: int = 0) -> int:
    """Loads and steps share one thread, so their passing needs never add up."""
    answering = pool_bytes(profile.kv, least) + max(profile.working_bytes, others_working)
    return answering if resident else profile.weight_bytes + max(profile.loading_bytes, answering)
