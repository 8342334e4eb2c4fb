"""A request's calls to the workers: each to the pod that can do it soonest."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import TypeVar, cast

from msgspec.structs import replace

from quartet_server.contract.limits import Limits
from quartet_server.contract.roles import Role
from quartet_server.gateway.metrics import Metrics
from quartet_server.gateway.routing import policy
from quartet_server.gateway.routing.catalog import Catalog
from quartet_server.gateway.routing.discovery import Fleet
from quartet_server.gateway.routing.policy import WorkerPod
from quartet_server.gateway.text.prompts import ServedModel
from quartet_server.gateway.timeline import timed
from quartet_server.wire.affinity import PrefixHashes
from quartet_server.wire.client import Replies, WorkerClient, WorkerLostError
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import (
    ENCODER_STAGES,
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

T = TypeVar("T")
R = TypeVar("R", Scores, Tokens)

MOST_STOPPED = 64


class AttemptError(ServingError):
    """The pods failed, and not the request: another attempt may succeed."""


@dataclass(frozen=True)
class Encoding:
    prepared: Prepared
    media: list[MediaRef]
    done: Callable[[], Coroutine[None, None, None]]
    """Returns once the embeddings can be pulled."""


@dataclass
class Decoding:
    """One call to a decode pod."""

    pod: WorkerPod
    _first: Tokens | Paused | None
    _replies: Replies
    _fleet: Fleet
    _pods: list[WorkerPod]
    """The one that was called, which for speech is an audio pod, and then the decode pod behind that."""

    async def next(self) -> Tokens | Paused:
        first, self._first = self._first, None
        if first is not None:
            return first
        with _doubting(self._fleet, *self._pods):
            reply: Tokens | Paused = await self._replies.next(Tokens, Paused)
        return reply


class Dispatcher:
    def __init__(self, catalog: Catalog, fleet: Fleet, client: WorkerClient, metrics: Metrics, limits: Limits) -> None:
        self.limits = limits
        self.catalog = catalog
        self.metrics = metrics
        self._fleet = fleet
        self._client = client
        self._stopped: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=MOST_STOPPED))

    def expect_prompt(self) -> None:
        """Wakes prefill. No request is held for it, since decode can stand in."""
        self._fleet.want(Role.PREFILL)

    def expect_sound(self) -> None:
        """Wakes audio, for another model that the request will come to need."""
        self._fleet.want(Role.AUDIO)

    def note_stopped(self, model: str, length: int) -> None:
        """A stop string ended an answer. The next decode pod is told, for its forecast."""
        self._stopped[model].append(length)

    def can_leave(self, pod: WorkerPod, model: ServedModel) -> bool:
        """Whether the pod drains, and another could go on with its streams. Until one can, they stay."""
        draining = pod.report is not None and pod.report.draining
        return draining and bool(policy.able(self._fleet.pods, Role.DECODE, model.name, model.card.fingerprint))

    @asynccontextmanager
    async def encode(self, model: ServedModel, request: Encode) -> AsyncIterator[Encoding]:
        """Entered once the encoder has read the file. It keeps the embeddings until the block is left."""
        marks = await asyncio.to_thread(PrefixHashes.of_file, request)
        stage = ENCODER_STAGES[request.kind]
        pod = await self._hold(model, stage, lambda able: policy.best(able, model.name, marks))
        pod.history.note(marks)
        pod.expect(model.name)

        async def done() -> None:
            with working, _doubting(self._fleet, pod):
                await replies.next(Encoded)

        with ExitStack() as working, ExitStack() as opening:
            working.enter_context(self._fleet.using(pod))
            working.enter_context(timed(stage, model.name))
            opening.enter_context(_doubting(self._fleet, pod))
            async with self._client.call(pod.address, request) as replies:
                prepared = await replies.next(Prepared)
                opening.close()
                yield Encoding(prepared, [replace(ref, pod=pod.address) for ref in prepared.media], done)

    @asynccontextmanager
    async def generate(
        self, model: ServedModel, generation: Generation, full: WorkerPod | None, split: bool
    ) -> AsyncIterator[Decoding]:
        """Entered once the first reply has come. The pod that is `full` gets it only if there is no other."""
        chat, fleet = model.card.task == "chat", self._fleet
        marks = PrefixHashes.of_prompt(generation) if chat else PrefixHashes()

        def choose(able: list[WorkerPod]) -> tuple[WorkerPod, WorkerPod | None] | None:
            decode, prefill = self._pair(model, [pod for pod in able if pod is not full] or able, marks)
            if not split:
                return decode, None
            lacking = chat and not prefill and not decode.runs(Role.PREFILL)
            return (
                None if lacking and any(p.doubted and p.runs(Role.PREFILL) for p in fleet.pods) else (decode, prefill)
            )

        decode, prefill = await self._hold(model, Role.DECODE, choose)
        fallback = chat and not prefill and not decode.runs(Role.PREFILL)
        stopped = list(self._stopped.pop(model.name, ()))
        request = Generate(generation, prefill.address if prefill else None, fallback, stopped)
        decode.history.note(marks)
        pods, call = [decode], cast(Request, request)
        if generation.speech:
            audio = await self._hold(model, Role.AUDIO, lambda able: policy.best(able, model.name, PrefixHashes()))
            audio.expect(model.name)
            pods, call = [audio, decode], Speak(request, decode.address)
        with ExitStack() as working, ExitStack() as opening:
            for pod in pods:
                working.enter_context(fleet.using(pod))
            opening.enter_context(timed(Role.PREFILL if chat else Role.DECODE, model.name))
            if prefill:
                prefill.history.note(marks)
                opening.enter_context(fleet.using(prefill))
            sources = {request.prefill_pod, *(ref.pod for ref in generation.media)}
            opening.enter_context(_doubting(fleet, *pods, *(pod for pod in fleet.pods if pod.address in sources)))
            async with self._client.call(pods[0].address, call) as replies:
                first: Tokens | Paused = await replies.next(Tokens, Paused)
                opening.close()
                with timed(Role.DECODE, model.name):
                    yield Decoding(decode, first, replies, fleet, pods)

    async def score(self, model: ServedModel, request: Score) -> list[bytes]:
        return (await self._ask(model, Role.PREFILL, request, Scores)).rows

    async def read(self, model: ServedModel, request: Read) -> Tokens:
        return await self._ask(model, Role.AUDIO, request, Tokens)

    async def _ask(self, model: ServedModel, stage: Role, request: Request, reply: type[R]) -> R:
        pod = await self._hold(model, stage, lambda able: policy.best(able, model.name, PrefixHashes()))
        pod.expect(model.name)
        with self._fleet.using(pod), _doubting(self._fleet, pod):
            async with self._client.call(pod.address, request) as replies:
                return await replies.next(reply)

    @contextmanager
    def warming(self, model: ServedModel) -> Iterator[None]:
        """Has an evicted decoder loaded while the request's media is encoded, and not only after that."""

        def warm(pod: WorkerPod, prefill_pod: str | None) -> asyncio.Task[None]:
            request = Warm(model.name, model.card.fingerprint, prefill_pod)
            return asyncio.create_task(self._client.warm(pod.address, request))

        task = None
        if able := policy.able(self._fleet.pods, Role.DECODE, model.name, model.card.fingerprint):
            decode, prefill = self._pair(model, able, PrefixHashes())
            if decode.state(model.name) != "ready":  # it passes the word on when its own load begins
                task = warm(decode, prefill.address if prefill else None)
            elif prefill and prefill.state(model.name) != "ready":
                task = warm(prefill, None)
        try:
            yield
        finally:
            if task:
                task.cancel()

    def _pair(
        self, model: ServedModel, decodes: list[WorkerPod], marks: PrefixHashes
    ) -> tuple[WorkerPod, WorkerPod | None]:
        """A decode pod, and a prefill pod if it needs one and there is one."""
        decode, prefill = policy.best(decodes, model.name, marks), None
        if model.card.task == "chat" and not decode.runs(Role.PREFILL):
            prefills = policy.able(self._fleet.pods, Role.PREFILL, model.name, model.card.fingerprint)
            prefill = policy.best(prefills, model.name, marks) if prefills else None
        for pod in filter(None, (decode, prefill)):
            pod.expect(model.name)
        return decode, prefill

    async def _hold(self, model: ServedModel, stage: Role, choose: Callable[[list[WorkerPod]], T | None]) -> T:
        def find() -> T | None:
            pods, fingerprint = self._fleet.pods, model.card.fingerprint
            if able := policy.able(pods, stage, model.name, fingerprint):
                return choose(able)
            unsure = any(pod.doubted and pod.runs(stage) for pod in pods)
            if not unsure and policy.complete_version(pods, model.name, [stage]):
                raise AttemptError(503, f'Model "{model.name}" is being replaced. Send the request again.')
            return None

        return await self._fleet.hold(model.name, [stage], find)


@contextmanager
def _doubting(fleet: Fleet, called: WorkerPod, *behind: WorkerPod) -> Iterator[None]:
    """A pod that passes on a failure does not say whose it was, so all that took part must report again."""
    try:
        yield
    except ServingError as error:
        if error.status != 503 or error.code in ("out_of_memory", "model_not_ready"):  # the pod has tried all it can
            raise
        for pod in [called] if isinstance(error, WorkerLostError) else [called, *behind]:
            fleet.doubt(pod)
        raise AttemptError(503, error.message, code=error.code) from error
