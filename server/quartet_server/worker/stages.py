"""What a worker does for each kind of request. Each is cancelled when its caller leaves."""

import asyncio
import contextlib
import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable

from quartet_server.contract.roles import Role
from quartet_server.engine.events import Admitted, Route
from quartet_server.wire.client import WorkerClient
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import (
    CardRequest,
    Embedding,
    Encode,
    Encoded,
    Generate,
    Generation,
    KvChunk,
    MediaRef,
    Prefill,
    Prepared,
    Pull,
    Reply,
    Tokens,
)
from quartet_server.worker.commands import Feed, StartEncode, StartGeneration
from quartet_server.worker.embeddings import EmbeddingStore
from quartet_server.worker.registry import Registry
from quartet_server.worker.supervisor import Job, Rank

Send = Callable[[Reply], Awaitable[None]]


def _content_key(request: Encode) -> str:
    digest = hashlib.sha256(f"{request.fingerprint} {request.kind} {request.detail} ".encode())
    digest.update(request.data)
    return digest.hexdigest()


class Stages:
    def __init__(self, registry: Registry, rank: Rank, client: WorkerClient) -> None:
        self._registry = registry
        self._rank = rank
        self._client = client
        self.embeddings = EmbeddingStore()
        self.handoff_bytes: Counter[tuple[str, str]] = Counter()
        """By model and direction."""

    async def card(self, request: CardRequest, send: Send) -> None:
        if card := self._registry.loaded(request.model, Role.DECODE).card:
            await send(card)

    async def encode(self, request: Encode, send: Send) -> None:
        stage = Role.VISUAL if request.kind == "image" else Role.AUDIO
        with contextlib.ExitStack() as held:
            with self._registry.use(request.model, stage, request.fingerprint) as ticket, self._rank.job() as job:
                job.send(StartEncode(job.id, request, await asyncio.to_thread(_content_key, request)))
                prepared = await job.next(Prepared)
                ticket.running = True
                await send(prepared)
                for key in prepared.keys:
                    held.enter_context(self.embeddings.hold(key, await job.next(Embedding)))
            await send(Encoded())
            await asyncio.Event().wait()  # the open connection is the lease on the embeddings

    async def pull(self, request: Pull, send: Send) -> None:
        if (embedding := self.embeddings.get(request.key)) is None:
            raise ServingError(503, "The encoder no longer has this request's media.", code="embedding_gone")
        await send(embedding)

    async def prefill(self, request: Prefill, send: Send) -> None:
        generation = request.generation
        with (
            self._registry.use(generation.model, Role.PREFILL, generation.fingerprint) as ticket,
            self._rank.job() as job,
        ):
            job.send(StartGeneration(job.id, generation, Route.SEND))
            await job.next(Admitted)
            ticket.running = True
            await self._feed_embeddings(job, generation)
            reply: KvChunk | Tokens
            while isinstance(reply := await job.next(KvChunk, Tokens), KvChunk):
                self.handoff_bytes[generation.model, "sent"] += len(reply.tensors)
                await send(reply)
            await send(reply)

    async def generate(self, request: Generate, send: Send) -> None:
        generation = request.generation
        with (
            self._registry.use(generation.model, Role.DECODE, generation.fingerprint) as ticket,
            self._rank.job() as job,
        ):
            job.send(StartGeneration(job.id, generation, Route.RECEIVE if request.prefill_pod else Route.WHOLE))
            await job.next(Admitted)
            ticket.running = True
            if request.prefill_pod:
                await self._feed_prefill(job, generation, request.prefill_pod)
            else:
                await self._feed_embeddings(job, generation)
            while True:
                await send(tokens := await job.next(Tokens))
                if tokens.finish:
                    return

    async def _feed_prefill(self, job: Job, generation: Generation, pod: str) -> None:
        async with self._client.call(pod, Prefill(generation)) as replies:
            reply: KvChunk | Tokens
            while isinstance(reply := await replies.next(KvChunk, Tokens), KvChunk):
                self.handoff_bytes[generation.model, "received"] += len(reply.tensors)
                job.send(Feed(job.id, reply))
            job.send(Feed(job.id, reply))

    async def _feed_embeddings(self, job: Job, generation: Generation) -> None:
        for media in generation.media:
            job.send(Feed(job.id, self.embeddings.get(media.key) or await self._pull(media)))

    async def _pull(self, media: MediaRef) -> Embedding:
        async with self._client.call(media.pod, Pull(media.key)) as replies:
            return await replies.next(Embedding)
