"""What a worker does for each kind of request. Each is cancelled when its caller leaves."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from msgspec.structs import replace

from quartet_server.contract.roles import Role
from quartet_server.wire.affinity import PrefixHashes, content_digest
from quartet_server.wire.client import WorkerClient
from quartet_server.wire.engine_events import Admitted, Handoff
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import (
    ENCODER_STAGES,
    CardRequest,
    Embedding,
    Encode,
    Encoded,
    Generate,
    Generation,
    KvChunk,
    MediaRef,
    Paused,
    Prefill,
    Prepared,
    Pull,
    Read,
    Reply,
    Score,
    Scores,
    Speak,
    Tokens,
    Warm,
    Warmed,
)
from quartet_server.wire.rank_messages import Feed, StartEncode, StartGeneration, StartScore, StartVoicing
from quartet_server.worker.admission import Registry, Ticket
from quartet_server.worker.embedding_cache import EmbeddingCache, Entry
from quartet_server.worker.ranks.jobs import Job
from quartet_server.worker.residency import kv_sizing
from quartet_server.worker.residency.entry import ModelEntry

log = logging.getLogger(__name__)

Send = Callable[[Reply], Awaitable[None]]

WARNING_SECONDS = 60


class Stages:
    def __init__(self, registry: Registry, client: WorkerClient, caches: dict[Role, EmbeddingCache]) -> None:
        self._registry = registry
        self._client = client
        self._warned = -float("inf")
        self._asking: dict[tuple[ModelEntry, str], asyncio.Task[None]] = {}
        self.caches = caches
        self.handoff_bytes: Counter[tuple[str, str]] = Counter()
        """By model and direction."""
        self.fallback_prefills: Counter[str] = Counter()

    async def card(self, request: CardRequest, send: Send) -> None:
        model = self._registry.model(request.model)
        if not (model.profile and (card := model.profile.card)):
            raise ServingError(400, f'This pod has no card of "{model.name}".')
        kv, pool = model.profile.kv, model.least_pool
        await send(replace(card, context=kv_sizing.context_of(kv, pool)) if kv and pool else card)

    async def warm(self, request: Warm, send: Send) -> None:
        """It holds nothing once the model is there, so it never keeps another waiting."""
        model = self._registry.model(request.model, fingerprint=request.fingerprint)
        if model.profile and model.profile.stages:
            async with self._registry.residency.hold(model, on_load=partial(self._warm, model, request.prefill_pod)):
                pass
        await send(Warmed())

    async def score(self, request: Score, send: Send) -> None:
        model = self._registry.model(request.model, Role.PREFILL, request.fingerprint)
        async with self._registry.use(model, Role.PREFILL, PrefixHashes()) as ticket:
            ticket.job.send(StartScore(ticket.job.id, request))
            await ticket.turn(Admitted)
            scores = await ticket.job.next(Scores)
        await send(scores)

    async def encode(self, request: Encode, send: Send) -> None:
        stage = ENCODER_STAGES[request.kind]
        model = self._registry.model(request.model, stage, request.fingerprint)
        key = secrets.token_hex()
        if request.cache:  # the stage's widths are not in the fingerprint, but change what other pods compute from this
            own = self._registry.stage(stage)
            key = f"{(await asyncio.to_thread(content_digest, request)).hex()}{own.dtype or ''}{own.quantization}"

        async def run(entry: Entry) -> None:
            async with self._registry.use(model, stage, PrefixHashes()) as ticket:
                ticket.job.send(StartEncode(ticket.job.id, request, key))
                entry.prepared.set_result(prepared := await ticket.turn(Prepared))
                for ref in prepared.media:
                    embedding = await ticket.job.next(Embedding)
                    self.caches[stage].require_room(entry)  # a burst has all come in before any of it is held
                    entry.embeddings[ref.key] = embedding

        with self.caches[stage].hold(model.name, key, run, keep=request.cache) as entry:
            await send(await entry.description())
            await entry.done()
            await send(Encoded())
            await asyncio.Event().wait()  # the open connection is the lease on the embeddings

    async def pull(self, request: Pull, send: Send) -> None:
        if (embedding := self._embedding(request.key)) is None:
            raise ServingError(503, "The encoder no longer has this request's media.", code="embedding_gone")
        await send(embedding)

    async def prefill(self, request: Prefill, send: Send) -> None:
        generation = request.generation
        async with self._use(generation, Role.PREFILL) as ticket:
            (job := ticket.job).send(StartGeneration(job.id, generation, Handoff.SEND, request.skip))
            with job.beside(self._feed(job, generation, await ticket.turn(Admitted), None)):
                reply: KvChunk | Tokens
                while isinstance(reply := await job.next(KvChunk, Tokens), KvChunk):
                    self.handoff_bytes[generation.model, "sent"] += len(reply.tensors)
                    await send(reply)
                await send(reply)

    async def generate(self, request: Generate, send: Send) -> None:
        generation, handoff = request.generation, Handoff.RECEIVE if request.prefill_pod else Handoff.NONE
        async with self._use(generation, Role.DECODE, request.prefill_pod) as ticket:
            (job := ticket.job).send(StartGeneration(job.id, generation, handoff, stopped=request.stopped))
            if request.fallback:
                self._note_fallback(generation.model)
            with job.beside(self._feed(job, generation, await ticket.turn(Admitted), request.prefill_pod)):
                await _pass_on(job.next, send)

    async def speak(self, request: Speak, send: Send) -> None:
        generation = request.generate.generation
        model = self._registry.model(generation.model, Role.AUDIO, generation.fingerprint)
        async with self._client.call(request.decode_pod, request.generate) as frames:
            first: Tokens | Paused = await frames.next(Tokens, Paused)  # holds are taken in one order: decode first
            async with self._registry.use(model, Role.AUDIO, PrefixHashes(), urgent=True, passing=True) as ticket:
                (job := ticket.job).send(StartVoicing(job.id, model.name, generation.latents))
                await ticket.turn(Admitted)

                async def feed(frame: Tokens | Paused) -> None:
                    job.send(Feed(job.id, frame))

                with job.beside(_pass_on(frames.next, feed, first)):
                    await _pass_on(job.next, send)

    async def read(self, request: Read, send: Send) -> None:
        model = self._registry.model(request.model, Role.AUDIO, request.fingerprint)
        async with self._registry.use(model, Role.AUDIO, PrefixHashes()) as ticket:
            ticket.job.send(StartVoicing(ticket.job.id, model.name, request))
            await ticket.turn(Admitted)
            spoken = await ticket.job.next(Tokens)
        await send(spoken)

    def _use(
        self, generation: Generation, stage: Role, prefill_pod: str | None = None
    ) -> AbstractAsyncContextManager[Ticket]:
        model = self._registry.model(generation.model, stage, generation.fingerprint)
        # The group that has a paused generation's prefix is the one that was full.
        marks = PrefixHashes() if generation.paused and stage is Role.DECODE else PrefixHashes.of_prompt(generation)
        urgent = generation.resumed
        passing, on_load = urgent or stage is Role.PREFILL, partial(self._warm, model, prefill_pod)
        return self._registry.use(model, stage, marks, urgent=urgent, passing=passing, on_load=on_load)

    def _warm(self, model: ModelEntry, pod: str | None) -> None:
        """Has that pod load it beside this one. Any sooner, and it might evict what this one has yet to finish with."""
        if pod and model.profile and (model, pod) not in self._asking:
            task = asyncio.create_task(self._client.warm(pod, Warm(model.name, model.profile.fingerprint)))
            self._asking[model, pod] = task
            task.add_done_callback(lambda _: self._asking.pop((model, pod)))

    def _note_fallback(self, model: str) -> None:
        self.fallback_prefills[model] += 1
        if time.monotonic() - self._warned > WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning('No prefill pod is up for model "%s", so decode computes the prompts.', model)

    async def _feed(self, job: Job, generation: Generation, admitted: Admitted, prefill_pod: str | None) -> None:
        for ref in (generation.media[index] for index in admitted.wanted):
            job.send(Feed(job.id, self._embedding(ref.key) or await self._pull(ref)))
        if admitted.handoff is Handoff.RECEIVE and prefill_pod:
            async with self._client.call(prefill_pod, Prefill(generation, admitted.cached)) as replies:
                reply: KvChunk | Tokens
                while isinstance(reply := await replies.next(KvChunk, Tokens), KvChunk):
                    self.handoff_bytes[generation.model, "received"] += len(reply.tensors)
                    job.send(Feed(job.id, reply))
                job.send(Feed(job.id, reply))

    def _embedding(self, key: str) -> Embedding | None:
        return next(filter(None, (cache.get(key) for cache in self.caches.values())), None)

    async def _pull(self, media: MediaRef) -> Embedding:
        async with self._client.call(media.pod, Pull(media.key)) as replies:
            return await replies.next(Embedding)


async def _pass_on(
    source: Callable[..., Awaitable[Tokens | Paused]],
    sink: Callable[[Tokens | Paused], Awaitable[None]],
    first: Tokens | Paused | None = None,
) -> None:
    """A generation's replies, up to its last."""
    reply = first or await source(Tokens, Paused)
    while isinstance(reply, Tokens) and not reply.finish:
        await sink(reply)
        reply = await source(Tokens, Paused)
    await sink(reply)
