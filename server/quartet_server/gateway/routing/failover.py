"""One generation, over as many calls as it takes.

A generation is a value, so whatever ends a call early has one remedy: send it again, with what it has generated.

| What happened                             | What follows                                                        |
|-------------------------------------------|---------------------------------------------------------------------|
| The decode pod is full, and says `Paused` | The generation goes to another pod, or to the same if it is alone.  |
| The decode pod drains                     | The generation moves as soon as another pod can take it.            |
| A pod or a rank on the way is lost        | Another attempt is made, as far as `attempts` allows.               |
| The prompt is too long for a prefill pod  | The decode pod computes it, since its KV pool may be larger.        |
| No pod has room, or none is ready         | A new request is refused. One that was under way waits.             |
| A rollout replaces the model              | Before the first token, the pipeline gets `ModelReplacedError`.     |

Failover never makes a prompt. Between attempts it changes only what has been generated and the references to the media,
which `media` has encoded again. After its first token, a generation stays with its version of the model.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from msgspec.structs import replace

from quartet_server.contract.roles import Role
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.routing.attempts import Attempts
from quartet_server.gateway.routing.dispatch import AttemptError, DecodeCall, Dispatcher
from quartet_server.gateway.routing.media import GenerationMedia
from quartet_server.gateway.routing.policy import WorkerPod
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Generation, Tokens

T = TypeVar("T")
Media = TypeVar("Media", bound=GenerationMedia, covariant=True)

RESUME_SECONDS = 600  # how long after its last token an answer that is under way waits for a pod
RESUME_INTERVAL = 1
_TRANSIENT_CODES = ("overloaded", "model_not_ready")


@dataclass(frozen=True)
class GenerationPlan(Generic[Media]):
    """All that failover needs in order to send a generation, however many times."""

    model: ServedModel
    """The version of the model that the prompt was made for."""
    generation: Generation
    """The generation, less its media's references, which each attempt fills in."""
    media: Media
    chosen_for: Sequence[Role] | None = None
    """The stages for which the catalog chose `model`. Until the first token, each retry asks whether it still would.

    None ties the generation to `model` from the start.
    """
    wake: Sequence[Role] = ()
    """The stages that each retry asks to have started, without waiting for them."""


class ModelReplacedError(Exception):
    """Before the first token, another version of the model has become the one to use. It needs a prompt of its own."""

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model.name)
        self.model = model


async def with_retries(dispatcher: Dispatcher, model: str, attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeats work that has a single result, and so nothing to resume, when its pods fail."""
    attempts = Attempts(dispatcher.metrics, model)
    while True:
        try:
            result = await attempt()
        except AttemptError as error:
            attempts.fail(error)
        else:
            attempts.succeed()
            return result


@dataclass
class _Progress:
    """How far a generation has come, and what its earlier calls have taught about where to send it."""

    generated: list[int] = field(default_factory=list)
    latents: list[bytes] = field(default_factory=list)
    sent: bool = False
    """An attempt has got as far as looking for a decode pod."""
    begun: bool = False
    """A pod has answered with tokens."""
    paused: bool = False
    """A pod had no room for it, and no token has come since."""
    last_token_at: float = field(default_factory=time.monotonic)
    left_pod: WorkerPod | None = None
    """The full or draining pod that it last left."""
    disaggregate: bool = True
    """A prefill pod may compute its prompt."""


class Failover:
    """Sees one generation through to its end. Its count of attempts lasts across a change of plan."""

    def __init__(self, dispatcher: Dispatcher, context: RequestContext, model_name: str) -> None:
        self._dispatcher = dispatcher
        self._context = context
        self._model_name = model_name
        self._attempts = Attempts(dispatcher.metrics, model_name)
        self._progress = _Progress()

    async def stream(self, plan: GenerationPlan[GenerationMedia]) -> AsyncGenerator[Tokens, None]:
        """Yields the generation's tokens, up to those that have a `finish`. Closing it ends the work in every pod.

        Before the first tokens it may raise `ModelReplacedError`. The caller then streams a plan for the new model.
        """
        progress = self._progress
        is_retry = False
        while True:
            try:
                if is_retry:
                    await self._check_plan(plan)
                is_retry = True
                async with AsyncExitStack() as call_scope:
                    call = await self._send(plan, call_scope)
                    while True:
                        reply = await call.next()
                        if not isinstance(reply, Tokens):
                            progress.paused = True
                            break
                        self._record(reply)
                        yield reply
                        if reply.finish:
                            return
                        if self._dispatcher.should_leave(call.pod, plan.model):
                            break
                progress.left_pod = call.pod
                self._count_move("full" if progress.paused else "draining")
            except ServingError as error:
                await self.recover(error)

    def stream_from(self, plan: GenerationPlan[GenerationMedia], generated: list[int]) -> AsyncGenerator[Tokens, None]:
        """Goes on as if these were the tokens so far. The earlier stream must have been closed."""
        self._progress.generated = generated
        return self.stream(plan)

    async def recover(self, error: ServingError) -> None:
        """Returns when it is time for another attempt, or raises if the error is final.

        A pipeline also brings here what goes wrong while it makes a plan, such as the loss of an encoder that has not
        yet given its placeholder, so that a request has one allowance of attempts.
        """
        progress = self._progress
        if isinstance(error, AttemptError):
            failed_before = self._attempts.failed
            self._attempts.fail(error)
            if progress.begun and not failed_before and self._attempts.failed:  # one move, however many attempts
                self._count_move("lost")
        elif error.code == "context_length_exceeded" and progress.sent and progress.disaggregate:
            progress.disaggregate = False  # prefill's pool may be smaller than decode's
        elif error.code in _TRANSIENT_CODES and self._may_wait():
            await asyncio.sleep(RESUME_INTERVAL)
        else:
            raise error

    async def _check_plan(self, plan: GenerationPlan[GenerationMedia]) -> None:
        """Before a retry, wakes the plan's stages and makes sure that its model is still the one to use."""
        self._dispatcher.wake(*plan.wake)
        if plan.chosen_for is None or self._progress.begun:
            return
        current = await self._dispatcher.catalog.model(self._model_name, plan.chosen_for)
        if current != plan.model:
            raise ModelReplacedError(current)

    async def _send(self, plan: GenerationPlan[GenerationMedia], call_scope: AsyncExitStack) -> DecodeCall:
        """Opens a call that lasts as long as `call_scope`. By its first reply, the pods have pulled the media."""
        progress = self._progress
        try:
            generation = replace(
                plan.generation,
                media=await plan.media.acquire(),
                generated=list(progress.generated),
                latents=list(progress.latents),
                paused=progress.paused,
            )
            progress.sent = True
            call = self._dispatcher.generate(
                self._context, plan.model, generation, progress.left_pod, progress.disaggregate
            )
            return await call_scope.enter_async_context(call)
        finally:
            await plan.media.end_leases()

    def _record(self, tokens: Tokens) -> None:
        progress = self._progress
        progress.generated += tokens.ids
        progress.latents += tokens.latents
        progress.begun = True
        progress.paused = False
        progress.last_token_at = time.monotonic()
        self._attempts.succeed()

    def _may_wait(self) -> bool:
        """Says whether the answer is under way, and so waits for a pod longer than a new request would."""
        progress = self._progress
        under_way = progress.begun or progress.paused
        return under_way and time.monotonic() - progress.last_token_at < RESUME_SECONDS

    def _count_move(self, reason: str) -> None:
        self._dispatcher.metrics.moves.labels(self._model_name, reason).inc()
