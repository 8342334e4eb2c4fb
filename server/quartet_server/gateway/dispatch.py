"""A request's calls to the workers: each to the least loaded pod, and all made again if a pod fails."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import ImageDetail
from quartet_server.gateway import routing
from quartet_server.gateway.catalog import Catalog
from quartet_server.gateway.fleet import Fleet
from quartet_server.gateway.metrics import Metrics
from quartet_server.gateway.prompts import Model
from quartet_server.gateway.routing import Pod
from quartet_server.wire.client import Replies, WorkerClient, WorkerLostError
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode, Encoded, Generate, Generation, MediaKind, MediaRef, Prepared, Tokens

T = TypeVar("T")

ATTEMPTS = 3  # few, because the request itself may be what kills the pods


class AttemptError(ServingError):
    """The pods failed, and not the request: another attempt may succeed."""


@dataclass(frozen=True)
class Encoding:
    prepared: Prepared
    media: list[MediaRef]
    done: Callable[[], Coroutine[None, None, None]]
    """Returns once the embeddings can be pulled."""


class Dispatcher:
    def __init__(self, catalog: Catalog, fleet: Fleet, client: WorkerClient, metrics: Metrics) -> None:
        self.catalog = catalog
        self._fleet = fleet
        self._client = client
        self._metrics = metrics

    async def persist(self, model: str, attempt: Callable[[], Awaitable[T]]) -> T:
        for _ in range(ATTEMPTS - 1):
            try:
                return await attempt()
            except AttemptError:
                self._metrics.retries.labels(model).inc()
        try:
            return await attempt()
        except AttemptError as error:  # as a plain error, or a chat would try its transcriptions all over again
            raise ServingError(503, error.message, code=error.code) from error

    @asynccontextmanager
    async def encode(
        self, model: Model, kind: MediaKind, data: bytes, detail: ImageDetail = "high"
    ) -> AsyncIterator[Encoding]:
        """Entered once the encoder has read the file. It keeps the embeddings until the block is left."""
        (pod,) = await self._choose(model, Role.VISUAL if kind == "image" else Role.AUDIO)
        request = Encode(model.name, model.card.fingerprint, kind, data, detail)

        async def done() -> None:
            with self._doubting(pod):
                await replies.next(Encoded)

        with self._fleet.using(pod), ExitStack() as opening:
            opening.enter_context(self._doubting(pod))
            async with self._client.call(pod.address, request) as replies:
                prepared = await replies.next(Prepared)
                opening.close()
                yield Encoding(prepared, [MediaRef(pod.address, key) for key in prepared.keys], done)

    @asynccontextmanager
    async def generate(self, model: Model, generation: Generation) -> AsyncIterator[tuple[Tokens, Replies]]:
        """Entered once the first tokens have come. Leaving the block ends the generation."""
        stages = [Role.DECODE, Role.PREFILL] if model.card.task == "chat" else [Role.DECODE]
        decode, *others = await self._choose(model, *stages)
        prefill = others[0] if others and not decode.runs(Role.PREFILL) else None
        request = Generate(generation, prefill.address if prefill else None)
        with self._fleet.using(decode), ExitStack() as opening:
            if prefill:
                opening.enter_context(self._fleet.using(prefill))
            sources = {request.prefill_pod, *(ref.pod for ref in generation.media)}
            opening.enter_context(self._doubting(decode, *(pod for pod in self._fleet.pods if pod.address in sources)))
            async with self._client.call(decode.address, request) as replies:
                first = await replies.next(Tokens)
                opening.close()
                yield first, replies

    async def _choose(self, model: Model, *stages: Role) -> list[Pod]:
        def find() -> list[Pod] | None:
            pods, fingerprint = self._fleet.pods, model.card.fingerprint
            chosen = [pod for stage in stages if (pod := routing.least_loaded(pods, stage, model.name, fingerprint))]
            if len(chosen) == len(stages):
                return chosen
            if routing.complete_version(pods, model.name, stages):
                raise AttemptError(503, f'Model "{model.name}" is being replaced. Send the request again.')
            return None

        return await self._fleet.hold(model.name, stages, find)

    @contextmanager
    def _doubting(self, called: Pod, *behind: Pod) -> Iterator[None]:
        """A pod that passes on a failure does not say whose it was, so all that took part must report again."""
        try:
            yield
        except ServingError as error:
            if error.status not in (409, 503):
                raise
            for pod in [called] if isinstance(error, WorkerLostError) else [called, *behind]:
                self._fleet.doubt(pod)
            raise AttemptError(503, error.message, code=error.code) from error
