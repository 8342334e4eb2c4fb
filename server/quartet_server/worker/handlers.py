"""What a worker does for each kind of request. A handler is cancelled when its caller leaves."""

import asyncio
import logging
import math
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
from quartet_server.wire.engine_events import Admitted, Handoff, Offered
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import (
    CardRequest,
    Embedding,
    EmbeddingOffer,
    Encode,
    Encoded,
    Generate,
    Generation,
    KvChunk,
    KvOffer,
    MediaRef,
    Paused,
    Prefill,
    Prepared,
    Pull,
    Read,
    Score,
    Scores,
    Speak,
    Tokens,
    Warm,
    Warmed,
)
from quartet_server.wire.modalities import MODALITIES
from quartet_server.wire.rank_messages import Feed, StartEncode, StartGeneration, StartScore, StartVoicing
from quartet_server.worker.admission import AdmissionControl, AdmittedRequest, SendReply
from quartet_server.worker.embedding_cache import CachedFile, EmbeddingCache
from quartet_server.worker.offers import LEAST_OFFERED_BYTES, Offers
from quartet_server.worker.ranks.jobs import Job
from quartet_server.worker.residency import kv_sizing
from quartet_server.worker.residency.entry import ModelEntry

log = logging.getLogger(__name__)

FALLBACK_WARNING_SECONDS = 60
"""The least time between two warnings that no prefill pod is up."""


class Handlers:
    """One method for each request in `wire.messages`, whose table says who calls it and what it replies."""

    def __init__(self, admission: AdmissionControl, client: WorkerClient, caches: dict[Role, EmbeddingCache]) -> None:
        self._admission = admission
        self._client = client
        self._warned_at = -math.inf
        self._warming: dict[tuple[ModelEntry, str], asyncio.Task[None]] = {}
        """The open calls that have another pod load a model, by model and pod."""
        self.caches = caches
        self.offers = Offers(self._local_embedding)
        self.handoff_bytes: Counter[tuple[str, str]] = Counter()
        """The KV that has passed between this pod and others, by model and direction."""
        self.fallback_prefills: Counter[str] = Counter()

    async def card(self, request: CardRequest, send: SendReply) -> None:
        """Replies with the model's card, its context cut to what this pod's KV pool can hold."""
        model = self._admission.find_model(request.model)
        profile = model.profile
        if not (profile and profile.card):
            raise ServingError(400, f'This pod has no card of "{model.name}".')
        card = profile.card
        if profile.kv and model.least_pool:
            card = replace(card, context=kv_sizing.context_of(profile.kv, model.least_pool))
        await send(card)

    async def warm(self, request: Warm, send: SendReply) -> None:
        """Loads a model. The hold ends as soon as the model is there, so it never keeps another one waiting."""
        model = self._admission.find_model(request.model, fingerprint=request.fingerprint)
        if model.profile and model.profile.stages:
            on_load = partial(self._warm_prefill_pod, model, request.prefill_pod)
            async with self._admission.residency.hold(model, on_load=on_load):
                pass
        await send(Warmed())

    async def score(self, request: Score, send: SendReply) -> None:
        """Embeds, reranks or classifies a batch of inputs."""
        model = self._admission.find_model(request.model, Role.PREFILL, request.fingerprint)
        async with self._admission.admit(model, Role.PREFILL, PrefixHashes(), send) as admitted:
            job = admitted.job
            job.send(StartScore(job.id, request, job.claimant, job.caller))
            await admitted.wait_until_running(Admitted)
            scores = await job.next(Scores)
        await send(scores)

    async def encode(self, request: Encode, send: SendReply) -> None:
        """Encodes an image or a recording, and keeps its embeddings for other pods to pull until the caller leaves."""
        stage = MODALITIES[request.kind].stage
        model = self._admission.find_model(request.model, stage, request.fingerprint)
        cache = self.caches[stage]
        key = await self._file_key(request, stage)

        async def run_encoder(file: CachedFile) -> None:
            async with self._admission.admit(model, stage, PrefixHashes(), send) as admitted:
                job = admitted.job
                decoding_bytes = self._admission.residency.decoding_bytes()
                job.send(StartEncode(job.id, request, key, job.claimant, decoding_bytes, job.caller))
                prepared = await admitted.wait_until_running(Prepared)
                file.prepared.set_result(prepared)
                for media in prepared.media:
                    embedding = await job.next(Embedding)
                    # Room was checked when the file came, but a burst of files all pass that check while the cache is
                    # still empty. So it is checked again before each embedding is stored.
                    cache.require_room(besides=file)
                    file.embeddings[media.key] = embedding

        with cache.hold(model.name, key, run_encoder, keep=request.cache) as file:
            prepared = await file.wait_until_prepared()
            request = replace(request, data=b"")  # the lease may last long, and the body's room ends with this reply
            await send(prepared)
            await file.wait_until_encoded()
            await send(Encoded())
            await asyncio.Event().wait()  # the open connection is the lease on the embeddings

    async def _file_key(self, request: Encode, stage: Role) -> str:
        """The name of a file's embeddings, here and in the prefix caches of other pods."""
        if not request.cache:
            return secrets.token_hex()
        digest = await asyncio.to_thread(content_digest, request)
        # The stage's precision is not in the model's fingerprint, but it changes what other pods compute from these.
        settings = self._admission.stage_settings(stage)
        return f"{digest.hex()}{settings.dtype or ''}{settings.quantization}"

    async def pull(self, request: Pull, send: SendReply) -> None:
        """Replies with one embedding that `encode` has made, or offers it if it is large."""
        embedding = self._local_embedding(request.key)
        if embedding is None:
            raise ServingError(503, "The encoder no longer has this request's media.", code="embedding_gone")
        size = len(embedding.tensors)
        await send(
            EmbeddingOffer(request.key, size) if request.takes_offer and size >= LEAST_OFFERED_BYTES else embedding
        )

    async def prefill(self, request: Prefill, send: SendReply) -> None:
        """Computes a prompt for a decode pod, and keeps its KV for that pod to fetch until the caller leaves."""
        generation = request.generation
        async with self._admit_generation(generation, Role.PREFILL, send) as admitted:
            job = admitted.job
            job.send(
                StartGeneration(
                    job.id,
                    generation,
                    Handoff.SEND,
                    request.skip,
                    claimant=job.claimant,
                    takes_offer=request.takes_offer,
                    caller=job.caller,
                )
            )
            needs = await admitted.wait_until_running(Admitted)
            with job.in_background(self._feed_inputs(job, generation, needs, None)):
                await (self._offer_kv if request.takes_offer else self._send_kv)(admitted, generation.model)

    async def _offer_kv(self, admitted: AdmittedRequest, model: str) -> None:
        job = admitted.job
        offer = await job.next(KvOffer)
        with self.offers.offering(offer, admitted.replica):
            await admitted.send(offer)
            await admitted.send(await job.next(Tokens))
            self.handoff_bytes[model, "sent"] += offer.size
            await admitted.end_trial()
            await job.next()  # nothing but a failure comes now

    async def _send_kv(self, admitted: AdmittedRequest, model: str) -> None:
        reply: KvChunk | Tokens = await admitted.job.next(KvChunk, Tokens)
        while isinstance(reply, KvChunk):
            self.handoff_bytes[model, "sent"] += len(reply.tensors)
            await admitted.send(reply)
            reply = await admitted.job.next(KvChunk, Tokens)
        await admitted.send(reply)

    async def generate(self, request: Generate, send: SendReply) -> None:
        """Streams a generation's tokens. Its prompt is computed here, or in the prefill pod that the request names."""
        generation = request.generation
        handoff = Handoff.RECEIVE if request.prefill_pod else Handoff.NONE
        async with self._admit_generation(generation, Role.DECODE, send, request.prefill_pod) as admitted:
            job = admitted.job
            job.send(
                StartGeneration(
                    job.id, generation, handoff, stopped=request.stopped, claimant=job.claimant, caller=job.caller
                )
            )
            if request.fallback:
                self._note_fallback(generation.model)
            needs: Admitted | Paused = await admitted.wait_until_running(Admitted, Paused)
            if isinstance(needs, Paused):
                await send(needs)
                return
            with job.in_background(self._feed_inputs(job, generation, needs, request.prefill_pod)):
                first: Tokens | Paused = await job.next(Tokens, Paused)
            await _forward_tokens(job.next, admitted.stream, first)

    async def speak(self, request: Speak, send: SendReply) -> None:
        """Has a decode pod's talker generate frames, and streams them on with the sound that the vocoder makes."""
        generation = request.generate.generation
        model = self._admission.find_model(generation.model, Role.AUDIO, generation.fingerprint)
        async with self._client.call(request.decode_pod, request.generate) as frames:
            # Every request takes its hold on decode first. Two that took theirs in opposite orders could deadlock.
            first: Tokens | Paused = await frames.next(Tokens, Paused)
            async with self._admission.admit(
                model, Role.AUDIO, PrefixHashes(), send, resumed=True, admitted_elsewhere=True
            ) as admitted:
                job = admitted.job
                job.send(StartVoicing(job.id, model.name, generation.latents, job.claimant, job.caller))
                await admitted.wait_until_running(Admitted)

                async def feed_vocoder(frame: Tokens | Paused) -> None:
                    job.send(Feed(job.id, frame))

                with job.in_background(_forward_tokens(frames.next, feed_vocoder, first)):
                    await _forward_tokens(job.next, admitted.stream)

    async def read(self, request: Read, send: SendReply) -> None:
        """Reads a text aloud with a voice that needs no talker."""
        model = self._admission.find_model(request.model, Role.AUDIO, request.fingerprint)
        async with self._admission.admit(model, Role.AUDIO, PrefixHashes(), send, resumed=request.resumed) as admitted:
            job = admitted.job
            job.send(StartVoicing(job.id, model.name, request, job.claimant, job.caller))
            await admitted.wait_until_running(Admitted)
            spoken = await job.next(Tokens)
        await send(spoken)

    def _admit_generation(
        self, generation: Generation, stage: Role, send: SendReply, prefill_pod: str | None = None
    ) -> AbstractAsyncContextManager[AdmittedRequest]:
        model = self._admission.find_model(generation.model, stage, generation.fingerprint)
        # A paused generation gets no affinity, since the replica that has its prefix is the one that was full.
        was_paused_here = generation.paused and stage is Role.DECODE
        has_begun = generation.resumed or stage is Role.PREFILL or bool(generation.media)
        is_fresh = any(cache.is_fresh(ref.key) for cache in self.caches.values() for ref in generation.media)
        return self._admission.admit(
            model,
            stage,
            PrefixHashes() if was_paused_here else PrefixHashes.of_prompt(generation),
            send,
            adapter=generation.adapter,
            also_runs=() if prefill_pod else [Role.PREFILL],
            resumed=generation.resumed,
            admitted_elsewhere=has_begun,
            admitted_here=is_fresh and not generation.resumed,
            on_load=partial(self._warm_prefill_pod, model, prefill_pod),
        )

    def _warm_prefill_pod(self, model: ModelEntry, pod: str | None) -> None:
        """Has the prefill pod load the model while this pod does.

        If it were asked any sooner, it might evict a model that this pod's requests still need there.
        """
        if pod and model.profile and (model, pod) not in self._warming:
            task = asyncio.create_task(self._client.warm(pod, Warm(model.name, model.profile.fingerprint)))
            self._warming[model, pod] = task
            task.add_done_callback(lambda _: self._warming.pop((model, pod)))

    def _note_fallback(self, model: str) -> None:
        self.fallback_prefills[model] += 1
        if time.monotonic() - self._warned_at > FALLBACK_WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning('No prefill pod is up for model "%s", so decode computes the prompts.', model)

    async def _feed_inputs(self, job: Job, generation: Generation, needs: Admitted, prefill_pod: str | None) -> None:
        """Gets the rank what it needs: the embeddings of the media, and the prompt's KV from a prefill pod.

        The call to that pod is the lease on the KV. It stays open until this is cancelled, once the rank has it all.
        """
        for index in needs.wanted:
            media = generation.media[index]
            job.send(Feed(job.id, self._local_embedding(media.key) or await self._pull_embedding(media)))
        if needs.handoff is not Handoff.RECEIVE or not prefill_pod:
            return
        async with self._client.call(prefill_pod, Prefill(generation, needs.cached, takes_offer=True)) as replies:
            reply: KvOffer | KvChunk | Tokens = await replies.next(KvOffer, KvChunk)
            if isinstance(reply, KvOffer):
                job.send(Feed(job.id, Offered(prefill_pod, reply)))
                job.send(Feed(job.id, await replies.next(Tokens)))
                self.handoff_bytes[generation.model, "received"] += reply.size
                await replies.next()  # nothing but a failure comes now
            while isinstance(reply, KvChunk):
                self.handoff_bytes[generation.model, "received"] += len(reply.tensors)
                job.send(Feed(job.id, reply))
                reply = await replies.next(KvChunk, Tokens)
            assert isinstance(reply, Tokens)
            job.send(Feed(job.id, reply))

    def _local_embedding(self, key: str) -> Embedding | None:
        for cache in self.caches.values():
            embedding = cache.get(key)
            if embedding:
                return embedding
        return None

    async def _pull_embedding(self, media: MediaRef) -> Embedding | Offered:
        async with self._client.call(media.pod, Pull(media.key, takes_offer=True)) as replies:
            reply: Embedding | EmbeddingOffer = await replies.next(Embedding, EmbeddingOffer)
        return reply if isinstance(reply, Embedding) else Offered(media.pod, reply)


async def _forward_tokens(
    source: Callable[..., Awaitable[Tokens | Paused]],
    sink: Callable[[Tokens | Paused], Awaitable[None]],
    first: Tokens | Paused | None = None,
) -> None:
    """Passes a generation's replies on, up to the one that finishes or pauses it. `first` was already received."""
    reply = first or await source(Tokens, Paused)
    while isinstance(reply, Tokens) and not reply.finish:
        await sink(reply)
        reply = await source(Tokens, Paused)
    await sink(reply)
