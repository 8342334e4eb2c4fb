"""One rank's part in one hand-off: a sequence's pages, and the threads that copy them out or in."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from torch import Tensor

from quartet_server.engine.connector.blocks import Block, StateBlock, block_bytes, plan_blocks
from quartet_server.engine.connector.transports import Receiver, Sender
from quartet_server.engine.kvcache.memory import KvCache, SequencePages
from quartet_server.kernels.transfer import beside_steps, mark
from quartet_server.wire.fetch import Connection, Fetch
from quartet_server.wire.messages import KvOffer


class Transfer:
    """Threads touch the pages only under a lock. So once `close` has returned, the pages can be given to anyone."""

    def __init__(self, cache: KvCache, rank: int, offer: KvOffer) -> None:
        self.offer = offer
        self.device = cache.backend.device
        self._shape = cache.spec.shape
        self._held_heads = cache.spec.held_heads(rank)
        self._cache: KvCache | None = cache
        """None once it is closed, so that a thread that has yet to notice keeps no pool alive."""
        self._pages: SequencePages | None = None
        self._changed = threading.Condition()
        self._connections: set[Connection] = set()

    def close(self) -> None:
        """Ends the transfer. This waits for the copy of one block at most, and never for the other pod."""
        with self._changed:
            self._cache = None
            for connection in self._connections:
                connection.interrupt()
            self._changed.notify_all()

    @contextlib.contextmanager
    def using(self, connection: Connection) -> Iterator[None]:
        """Has `close` interrupt a connection."""
        with self._changed:
            self._open_cache()
            self._connections.add(connection)
        try:
            yield
        finally:
            with self._changed:
                self._connections.remove(connection)

    def blocks(self, fetch: Fetch) -> list[Block]:
        """Raises `ValueError` if the fetch names heads that this rank does not hold."""
        for (first, end), (first_held, held_end) in zip(fetch.heads, self._held_heads, strict=True):
            if first < end and not first_held <= first < end <= held_end:
                raise ValueError(f"This rank does not hold heads {first} to {end}.")
        return list(plan_blocks(self._shape, self.offer, fetch))

    def _open_cache(self) -> KvCache:
        if self._cache is None:
            raise ConnectionAbortedError("the request has ended.")
        return self._cache

    def _copy(self, fetch: Fetch, block: Block, buffer: Tensor, *, into_pages: bool) -> None:
        values = buffer.view(block.dtype).view(block.shape)
        with self._changed, beside_steps(self.device, "hand-offs"):
            cache = self._open_cache()
            assert self._pages is not None
            if isinstance(block, StateBlock):
                (cache.write_state if into_pages else cache.read_state)(self._pages.state, block.start, values)
                return
            first, end = fetch.heads[block.kind]
            first_held, _ = self._held_heads[block.kind]
            heads = slice(first - first_held, end - first_held)
            copy = cache.write_block if into_pages else cache.read_block
            copy(block.kind, block.layers, heads, self._pages, block.tokens, values)


class Outgoing(Transfer):
    """A prompt on a prefill rank. Each of its blocks can be sent once the device has computed it."""

    def __init__(self, cache: KvCache, rank: int, offer: KvOffer) -> None:
        super().__init__(cache, rank, offer)
        self.moved_at = time.monotonic()
        """When a step last added to the prompt, or a block last left."""
        self._steps: list[tuple[int, Callable[[], None]]] = []
        """For each step so far, how many tokens are computed after it, and a function that waits for it."""

    def advance(self, computed: int, pages: SequencePages | None) -> None:
        """Says that the device has been given a step. The pages come with the first, and are the same from then on."""
        with self._changed:
            self._pages = self._pages or pages
            self._steps.append((computed, mark(self.device)))
            self.moved_at = time.monotonic()
            self._changed.notify_all()

    def send(self, fetch: Fetch, blocks: list[Block], sender: Sender) -> None:
        for block in blocks:
            self._wait_until_computed(block.tokens.stop)
            with sender.sending(block_bytes(block)) as buffer:
                self._copy(fetch, block, buffer, into_pages=False)
            self.moved_at = time.monotonic()
        sender.finish()

    def _wait_until_computed(self, tokens: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._cache is None or (self._steps and self._steps[-1][0] >= tokens))
            self._open_cache()
            wait_for_device = next(wait for computed, wait in self._steps if computed >= tokens)
        wait_for_device()


class Incoming(Transfer):
    """A prompt on a decode rank."""

    def __init__(self, cache: KvCache, rank: int, offer: KvOffer, pages: SequencePages) -> None:
        super().__init__(cache, rank, offer)
        self.arrived = offer.start
        """About how many tokens' KV the pages have."""
        self._pages = pages
        self._wait_for_earlier_steps = mark(self.device)  # one of them may still write for the pages' last user

    def receive(self, fetch: Fetch, receiver: Receiver) -> None:
        self._wait_for_earlier_steps()
        for block in self.blocks(fetch):
            with receiver.receiving(block_bytes(block)) as buffer:
                self._copy(fetch, block, buffer, into_pages=True)
            self.arrived = block.tokens.stop
        receiver.finish()
