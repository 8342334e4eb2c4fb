"""One model's hand-offs, on every rank of its tensor-parallel group. Only the inference thread calls this."""

import secrets
from collections.abc import Callable
from concurrent.futures import Future

from quartet_server.distributed.group import GroupMember, TensorParallelGroup, broadcast_to_followers
from quartet_server.engine.connector.blocks import DTYPES, describe, plan_fetches
from quartet_server.engine.connector.endpoint import Endpoint
from quartet_server.engine.connector.transfers import Incoming, Outgoing
from quartet_server.engine.kvcache.memory import KvCache, SequencePages
from quartet_server.engine.kvcache.spec import STATE_DTYPE, KvSpec
from quartet_server.engine.kvcache.transfer import BadHandoffError
from quartet_server.wire.fetch import Fetch
from quartet_server.wire.messages import KvOffer

LEAST_BLOCK_BYTES = 1 << 10
MOST_BLOCK_BYTES = 64 << 20


class KvConnector(GroupMember):
    """A hand-off is known by its request's id. It has a claim on the sequence's pages until it is closed."""

    def __init__(self, tp_group: TensorParallelGroup, name: str, cache: KvCache, endpoint: Endpoint) -> None:
        super().__init__(tp_group, name)
        self.endpoint = endpoint
        self.outgoing: dict[int, Outgoing] = {}
        self.incoming: dict[int, Incoming] = {}
        self.problem: str | None = None
        """What any rank's endpoint said of its transport, when the last hand-off ended."""
        self._cache = cache
        self._spec = cache.spec
        self._fetches: dict[int, list[Future[None]]] = {}

    def __contains__(self, request_id: int) -> bool:
        return request_id in self.outgoing or request_id in self.incoming

    @broadcast_to_followers
    def close(self, request_id: int) -> None:
        if request_id in self.outgoing:
            self.endpoint.withdraw(self.outgoing[request_id].offer.ticket)
            self.outgoing.pop(request_id).close()
        else:
            del self._fetches[request_id]
            self.incoming.pop(request_id).close()

    # Prefill's side

    def make_offer(self, fingerprint: str, tokens: range) -> KvOffer:
        spec = self._spec
        window_start = _window_start(spec, tokens.stop)
        numbers = sum(
            kind.shape.size * (tokens.stop - max(tokens.start, window_start if kind.window else 0))
            for kind in spec.shape.kinds
        )
        return KvOffer(
            ticket=secrets.token_hex(16),
            fingerprint=fingerprint,
            shape=describe(spec.shape),
            start=tokens.start,
            end=tokens.stop,
            window_start=window_start,
            dtype=str(spec.dtype),
            heads=[spec.held_heads(rank) for rank in range(spec.ranks)],
            block_bytes=self.endpoint.block_bytes,
            size=numbers * spec.dtype.itemsize + spec.shape.state_size * STATE_DTYPE.itemsize,
        )

    @broadcast_to_followers
    def publish(self, request_id: int, offer: KvOffer) -> None:
        self.outgoing[request_id] = Outgoing(self._cache, self.tp_group.rank, offer)
        self.endpoint.publish(self.outgoing[request_id])

    @broadcast_to_followers
    def advance(self, request_id: int, computed: int, pages: SequencePages | None) -> None:
        self.outgoing[request_id].advance(computed, pages)

    # Decode's side

    def check_offer(self, offer: KvOffer, fingerprint: str, tokens: range) -> None:
        """Raises `BadHandoffError` unless every rank can fetch the offer, and it is of these tokens and weights."""
        spec = self._spec
        if offer.fingerprint != fingerprint:
            raise BadHandoffError("it was computed with other weights")
        if offer.shape != describe(spec.shape) or offer.dtype not in DTYPES:
            raise BadHandoffError(f"a cache of {offer.shape} in {offer.dtype} does not fit the model")
        if (offer.start, offer.end, offer.window_start) != (
            tokens.start,
            tokens.stop,
            _window_start(spec, tokens.stop),
        ):
            raise BadHandoffError(f"tokens {offer.start} to {offer.end} came for {tokens.start} to {tokens.stop}")
        if not LEAST_BLOCK_BYTES <= offer.block_bytes <= MOST_BLOCK_BYTES:
            raise BadHandoffError(f"its blocks are of {offer.block_bytes} bytes")
        try:
            for rank in range(spec.ranks):
                self._plan(offer, rank)
        except (ValueError, IndexError) as error:
            raise BadHandoffError(f"its heads do not fit the model ({error})") from error

    @broadcast_to_followers
    def fetch(
        self,
        request_id: int,
        pod: str,
        offer: KvOffer,
        pages: SequencePages,
        *,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        """Begins to fill the pages. `on_end` is called, on any thread, at the end of each of the leader's fetches."""
        rank = self.tp_group.rank
        incoming = Incoming(self._cache, rank, offer, pages)
        self.incoming[request_id] = incoming
        self._fetches[request_id] = [self.endpoint.fetch_kv(pod, incoming, fetch) for fetch in self._plan(offer, rank)]
        for future in self._fetches[request_id]:
            future.add_done_callback(lambda _: on_end())

    def has_fetched(self, request_id: int) -> bool:
        """Tells whether this rank's fetches have ended, well or not."""
        return all(future.done() for future in self._fetches[request_id])

    @broadcast_to_followers
    def errors(self, request_id: int) -> list[str] | None:
        """Returns what went wrong on any rank, or None while some still fetch. With no error, all the KV is here."""
        own = None
        if self.has_fetched(request_id):
            own = [str(future.exception()) for future in self._fetches[request_id] if future.exception()]
        by_rank = self.tp_group.all_gather((own, self.endpoint.problem))
        self.problem = next((problem for _, problem in by_rank if problem), None)
        if any(errors is None for errors, _ in by_rank):
            return None
        return [error for errors, _ in by_rank for error in errors or ()]

    def _plan(self, offer: KvOffer, rank: int) -> list[Fetch]:
        return plan_fetches(offer, self._spec.held_heads(rank), bool(self._spec.shape.state_size), rank)


def _window_start(spec: KvSpec, length: int) -> int:
    return spec.layout.window_start(length, spec.page_size) if spec.layout.rings else 0
