"""What passes between the engine and its pod. Nothing here needs torch, so the pod's HTTP process can read it."""

import logging
from collections.abc import Callable
from enum import Enum, auto

from msgspec import Struct

from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import (
    Embedding,
    EmbeddingOffer,
    Failure,
    KvChunk,
    KvOffer,
    Paused,
    Prepared,
    Scores,
    Tokens,
)

log = logging.getLogger(__name__)


class Handoff(Enum):
    """A generation's part in disaggregated prefill, where one pod computes the prompt's KV and hands it to another."""

    NONE = auto()
    """The prompt and the answer are both computed here."""
    SEND = auto()
    """The prompt is computed here, for a decode pod."""
    RECEIVE = auto()
    """The prompt's KV and the first token come from a prefill pod."""


class Admitted(Struct, frozen=True, tag=True):
    """The request has its pages. Its embeddings or its hand-off can now be fetched."""

    handoff: Handoff
    cached: int
    """How many of the request's tokens had their KV in the prefix cache."""
    wanted: list[int]
    """The indexes of the media whose embeddings the request must be fed. The others lie wholly in that prefix."""


class Offered(Struct, frozen=True, tag=True):
    """An offer that a rank is to fetch, and the `host:port` of the pod that made it."""

    pod: str
    offer: KvOffer | EmbeddingOffer


FedItem = Embedding | Offered | KvChunk | Tokens | Paused
"""Something that a running request needs from another stage."""

Event = Admitted | Prepared | Embedding | KvOffer | KvChunk | Tokens | Paused | Scores | Failure
Emit = Callable[[int, Event], None]
"""Called with a request's id and what happened to it."""


class RunnerStats(Struct):
    """The work that one part of a model has done, and what it holds now."""

    steps: int = 0
    encoded_items: int = 0
    prefill_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    paused: int = 0
    guessed_tokens: int = 0
    """The draft tokens that prompt lookup proposed, of which `accepted_tokens` were right."""
    accepted_tokens: int = 0
    graph_bytes: int = 0
    kv_pages: int = 0
    kv_pages_used: int = 0
    kv_pages_cached: int = 0
    kv_host_pages_cached: int = 0
    kv_pages_touched: int = 0
    """The pages that were ever used. On a CPU, only these take memory."""
    forecast_tokens: int = 0
    graph_steps: int = 0
    """The passes that were replayed from a CUDA graph."""
    eager_steps: int = 0
    """The passes that a graph was meant for, and that ran without one."""
    notes: list[str] = []
    """What has turned out not to work as the spec asks."""


def failure(error: BaseException) -> Failure:
    """The `Failure` that tells a client of an error. An error not written for clients goes to the log instead."""
    if isinstance(error, ServingError):
        return Failure.of(error)
    log.error("A request failed.", exc_info=error)
    return Failure(500, f"The model failed with {type(error).__name__}. The cause is in the worker's log.")
