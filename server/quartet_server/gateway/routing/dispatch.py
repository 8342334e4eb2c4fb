"""A request's calls to the workers: each goes to the pod that can do it soonest.

Every method here makes one attempt. It waits for a pod that has the right version of the model, counts the call against
that pod, and opens it. If the pods fail, they are marked suspect and `AttemptError` is raised. Trying again is left to
`failover`.

A call is a context manager wherever its connection is a lease: leaving the block ends the work in the pod.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from quartet_server.contract.roles import Role
from quartet_server.gateway import pools
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.metrics import GatewayMetrics
from quartet_server.gateway.routing import policy
from quartet_server.gateway.routing.catalog import Catalog
from quartet_server.gateway.routing.discovery import PodDirectory
from quartet_server.gateway.routing.policy import WorkerPod
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.wire.affinity import PrefixHashes
from quartet_server.wire.client import Replies, WorkerClient, WorkerLostError
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import (
    Encode,
    Encoded,
    Generate,
    Generation,
    MediaRef,
    Paused,
    Prepared,
    Read,
    Request,
    Score,
    Scores,
    Speak,
    Tokens,
    Warm,
)
from quartet_server.wire.modalities import MODALITIES

T = TypeVar("T")
R = TypeVar("R", Scores, Tokens)

MAX_STOPPED_LENGTHS = 64  # kept for each model until its next generation is sent
_FINAL_CODES = ("out_of_memory", "model_not_ready")  # a pod that answers with these is well, and has tried all it can


class AttemptError(ServingError):
    """The pods failed, and not the request: another attempt may succeed."""


@dataclass(frozen=True)
class EncodeCall:
    """An open call to an encoder that has read its file. The encoder keeps the embeddings while the call is open."""

    prepared: Prepared
    media: list[MediaRef]
    """The references by which other pods pull the embeddings from this encoder."""
    wait_until_encoded: Callable[[], Coroutine[None, None, None]]
    """Returns once the embeddings can be pulled. Call it only once."""


@dataclass
class DecodeCall:
    """An open call to a decode pod."""

    pod: WorkerPod
    _first_reply: Tokens | Paused | None
    _replies: Replies
    _directory: PodDirectory
    _chain: list[WorkerPod]
    """The pod that was called, which for speech is an audio pod, and then the decode pod behind that."""

    async def next(self) -> Tokens | Paused:
        if self._first_reply is not None:
            first_reply = self._first_reply
            self._first_reply = None
            return first_reply
        try:
            reply: Tokens | Paused = await self._replies.next(Tokens, Paused)
        except ServingError:
            with _suspecting(self._directory, *self._chain):  # only here, since it would cost every token
                raise
        return reply


class _PodPair(NamedTuple):
    decode: WorkerPod
    prefill: WorkerPod | None
    """None has the decode pod compute the prompt itself."""


class Dispatcher:
    """Chooses a pod for each call to a stage, and makes the call."""

    def __init__(
        self, catalog: Catalog, directory: PodDirectory, client: WorkerClient, metrics: GatewayMetrics
    ) -> None:
        self.catalog = catalog
        self.metrics = metrics
        self.directory = directory
        self._client = client
        self._stopped_lengths: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=MAX_STOPPED_LENGTHS))

    def wake(self, *stages: Role) -> None:
        """Has stages that are scaled to zero started, without holding the request for them."""
        self.directory.want(*stages)

    def note_stopped(self, model: str, length: int) -> None:
        """Notes the length of an answer that a stop string ended. The next decode pod is told, for its forecast."""
        self._stopped_lengths[model].append(length)

    def should_leave(self, pod: WorkerPod, model: ServedModel) -> bool:
        """Says whether the pod is draining and another could go on with its streams. Until one can, they stay."""
        draining = pod.report is not None and pod.report.draining
        return draining and bool(self._eligible(model, Role.DECODE))

    def ready_pods(self, model: ServedModel, stage: Role) -> int:
        """Counts the pods that have this stage of the model in memory."""
        return sum(pod.state(model.name) == "ready" for pod in self._eligible(model, stage))

    @asynccontextmanager
    async def encode(self, context: RequestContext, model: ServedModel, request: Encode) -> AsyncIterator[EncodeCall]:
        """Sends a file to an encoder. The block is entered once the file has been read, before it is encoded."""
        request = replace(request, cache_salt=context.policy.salted(""))
        hashes = await pools.hashing.run(len(request.data), PrefixHashes.of_file, request)
        stage = MODALITIES[request.kind].stage
        pod = await self._choose(model, stage, hashes)
        pod.affinity.note(hashes)

        # The call outlives the encoder's work, so the pod's load and the stage's time end before the block does.
        with ExitStack() as until_encoded, ExitStack() as until_prepared:
            until_encoded.enter_context(self.directory.using(pod))
            until_encoded.enter_context(context.timeline.timed(stage, model.name))
            until_prepared.enter_context(_suspecting(self.directory, pod))
            async with self._client.call(pod.address, request) as replies:
                prepared = await replies.next(Prepared)
                until_prepared.close()  # what the caller's block raises is not this pod's failure

                async def wait_until_encoded() -> None:
                    with until_encoded, _suspecting(self.directory, pod):
                        await replies.next(Encoded)

                media = [replace(reference, pod=pod.address) for reference in prepared.media]
                yield EncodeCall(prepared, media, wait_until_encoded)

    @asynccontextmanager
    async def generate(
        self,
        context: RequestContext,
        model: ServedModel,
        generation: Generation,
        avoid: WorkerPod | None,
        disaggregate: bool,
    ) -> AsyncIterator[DecodeCall]:
        """Sends a generation to a decode pod. The block is entered once the first reply has come.

        The pod to `avoid` is chosen only if there is no other. Unless `disaggregate` is set, no prefill pod is used.
        """
        directory = self.directory
        generation = replace(generation, cache_salt=context.policy.salted(generation.cache_salt))
        is_chat = model.card.task == "chat"
        hashes = PrefixHashes.of_prompt(generation) if is_chat else PrefixHashes()
        choose = partial(self._choose_for_generation, model, hashes, generation.features, avoid, disaggregate)
        decode, prefill = await self._wait_for_pod(model, Role.DECODE, choose)
        request = Generate(
            generation,
            prefill_pod=prefill.address if prefill else None,
            fallback=prefill is None and _needs_prefill_pod(model, decode),
            stopped=list(self._stopped_lengths.pop(model.name, ())),
        )
        decode.affinity.note(hashes)

        # A talker's frames come back through an audio pod, which calls the decode pod and turns them into sound.
        chain = [decode]
        message: Request = request
        if generation.speech:
            chain.insert(0, await self._choose(model, Role.AUDIO, PrefixHashes()))
            message = Speak(request, decode.address)

        # Up to the first reply the prefill pod and the encoders take part too. After it, only the chain does.
        with ExitStack() as until_closed, ExitStack() as until_first_reply:
            for pod in chain:
                until_closed.enter_context(directory.using(pod))
            until_first_reply.enter_context(
                context.timeline.timed(Role.PREFILL if is_chat else Role.DECODE, model.name)
            )
            if prefill:
                prefill.affinity.note(hashes)
                until_first_reply.enter_context(directory.using(prefill))
            source_addresses = {request.prefill_pod, *(reference.pod for reference in generation.media)}
            sources = [pod for pod in directory.pods if pod.address in source_addresses]
            until_first_reply.enter_context(_suspecting(directory, *chain, *sources))
            async with self._client.call(chain[0].address, message) as replies:
                first_reply: Tokens | Paused = await replies.next(Tokens, Paused)
                until_first_reply.close()
                with context.timeline.timed(Role.DECODE, model.name):
                    yield DecodeCall(decode, first_reply, replies, directory, chain)

    async def score(self, model: ServedModel, request: Score) -> list[bytes]:
        """Returns the embedding or the logits of each input."""
        scores = await self._call_once(model, Role.PREFILL, request, Scores)
        return scores.rows

    async def read(self, model: ServedModel, request: Read) -> Tokens:
        """Has a voice that needs no talker read a text aloud."""
        return await self._call_once(model, Role.AUDIO, request, Tokens)

    @contextmanager
    def warming(self, model: ServedModel) -> Iterator[None]:
        """Has an evicted decoder loaded while the request's media is encoded, and not only after that."""
        task = self._start_warming(model)
        try:
            yield
        finally:
            if task:
                task.cancel()

    def _start_warming(self, model: ServedModel) -> asyncio.Task[None] | None:
        decode_pods = self._eligible(model, Role.DECODE)
        if not decode_pods:
            return None
        decode, prefill = self._best_pair(model, decode_pods, PrefixHashes())
        if decode.state(model.name) != "ready":
            # The decode pod passes the word on to the prefill pod when its own load begins.
            request = Warm(model.name, model.card.fingerprint, prefill.address if prefill else None)
            return asyncio.create_task(self._client.warm(decode.address, request))
        if prefill and prefill.state(model.name) != "ready":
            return asyncio.create_task(self._client.warm(prefill.address, Warm(model.name, model.card.fingerprint)))
        return None

    async def _call_once(self, model: ServedModel, stage: Role, request: Request, reply: type[R]) -> R:
        """Makes a call that has a single reply."""
        pod = await self._choose(model, stage, PrefixHashes())
        with self.directory.using(pod), _suspecting(self.directory, pod):
            async with self._client.call(pod.address, request) as replies:
                return await replies.next(reply)

    def _eligible(self, model: ServedModel, stage: Role) -> list[WorkerPod]:
        pods = policy.eligible(self.directory.pods, stage, model.name, model.card.fingerprint)
        if model.adapter and stage in (Role.PREFILL, Role.DECODE):
            return [pod for pod in pods if pod.has_adapter(model.name, model.adapter.fingerprint)]
        return pods

    def _is_replaced(self, model: ServedModel, stage: Role) -> bool:
        """Says, of a version that no pod of the stage has, whether the stage serves another in its place."""
        pods = self.directory.pods
        fingerprint = policy.complete_version(pods, model.name, [stage])
        if self._has_suspect(stage) or fingerprint is None:
            return False
        reports = [pod.adapter(model.name, model.adapter.name) for pod in pods if model.adapter and pod.runs(stage)]
        return not any(report and report.state == "loading" for report in reports)

    def _has_suspect(self, stage: Role) -> bool:
        """Says whether a pod of this stage is out of use only until its next report, which is a moment away."""
        return any(pod.suspect and pod.runs(stage) for pod in self.directory.pods)

    async def _choose(self, model: ServedModel, stage: Role, hashes: PrefixHashes) -> WorkerPod:
        """Waits until the stage has a pod for the model, and returns the best."""
        pod = await self._wait_for_pod(model, stage, lambda pods: policy.best(pods, model.name, hashes))
        pod.expect(model.name)
        return pod

    def _choose_for_generation(
        self,
        model: ServedModel,
        hashes: PrefixHashes,
        features: Collection[str],
        avoid: WorkerPod | None,
        disaggregate: bool,
        decode_pods: list[WorkerPod],
    ) -> _PodPair | None:
        """Returns the pods for a generation, or None if it should wait for another report."""
        decode_pods = [pod for pod in decode_pods if pod.knows(features)]
        if not decode_pods:
            if self._has_suspect(Role.DECODE):
                return None
            raise _release_too_old(model, features)
        others = [pod for pod in decode_pods if pod is not avoid]
        pair = self._best_pair(model, others or decode_pods, hashes, features)
        if not disaggregate:
            return _PodPair(pair.decode, None)
        if pair.prefill is None and _needs_prefill_pod(model, pair.decode) and self._has_suspect(Role.PREFILL):
            return None  # decode stands in for prefill only once that is known to be gone
        return pair

    def _best_pair(
        self, model: ServedModel, decode_pods: list[WorkerPod], hashes: PrefixHashes, features: Collection[str] = ()
    ) -> _PodPair:
        """Returns the best decode pod, with a prefill pod if it needs one and there is one that has the features."""
        adapter = model.adapter.fingerprint if model.adapter else ""
        decode = policy.best(decode_pods, model.name, hashes, adapter)
        prefill_pods = self._eligible(model, Role.PREFILL) if _needs_prefill_pod(model, decode) else []
        prefill_pods = [pod for pod in prefill_pods if pod.knows(features)]
        prefill = policy.best(prefill_pods, model.name, hashes, adapter) if prefill_pods else None
        decode.expect(model.name)
        if prefill:
            prefill.expect(model.name)
        return _PodPair(decode, prefill)

    async def _wait_for_pod(self, model: ServedModel, stage: Role, choose: Callable[[list[WorkerPod]], T | None]) -> T:
        """Waits until `choose` picks among the stage's pods that have this version of the model.

        If the stage serves only another version, a rollout has taken this one away and waiting would be in vain, so
        the attempt fails at once.
        """

        def find() -> T | None:
            pods = self._eligible(model, stage)
            if pods:
                return choose(pods)
            if self._is_replaced(model, stage):
                name = model.adapter.name if model.adapter else model.name
                raise AttemptError(503, f'Model "{name}" is being replaced. Send the request again.')
            return None

        return await self.directory.hold(model.name, [stage], find)


def _needs_prefill_pod(model: ServedModel, decode: WorkerPod) -> bool:
    """Says whether the prompt belongs in another pod. Only chat models' prompts are disaggregated."""
    return model.card.task == "chat" and not decode.runs(Role.PREFILL)


def _release_too_old(model: ServedModel, features: Collection[str]) -> ServingError:
    message = (
        f'The pods of model "{model.name}" run a release that is too old for {" and ".join(sorted(features))}. '
        "Send the request again once they have been upgraded."
    )
    return ServingError(503, message, code="model_not_ready")


@contextmanager
def _suspecting(directory: PodDirectory, called: WorkerPod, *behind: WorkerPod) -> Iterator[None]:
    """Turns a pod's failure in the block into an `AttemptError`, and marks the pods that may have caused it suspect.

    A broken connection points at the pod that was called. But a pod that passes on a failure does not say whose it
    was, so then the pods `behind` it must report again as well.
    """
    try:
        yield
    except ServingError as error:
        if error.status != 503 or error.code in _FINAL_CODES:
            raise
        if error.code != "displaced":  # a pod that sends work back is well
            suspects = [called] if isinstance(error, WorkerLostError) else [called, *behind]
            for pod in suspects:
                directory.mark_suspect(pod)
        raise AttemptError(503, error.message, code=error.code, param=error.param) from error
