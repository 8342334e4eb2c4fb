"""What a rank's loop asks of each kind of work: generating, encoding media, pooling, and making sound.

A runner queues the requests for one part of one model, and works them off a step at a time. There are four:
`Generator`, `EncoderRunner`, `PoolingRunner` and `VocoderRunner`.

`ModelRunner` is not one of them, despite its name, which is vLLM's. It knows no requests: it runs the forward passes
that a `Generator` gives it, on every rank. Runners exist only on the leading rank.
"""

from abc import abstractmethod
from typing import ClassVar, Generic, Protocol, TypeVar

from quartet_server.engine.oom import BatchLimit, StepOutOfMemoryError, is_out_of_memory, out_of_memory
from quartet_server.wire.engine_events import Emit, FedItem, RunnerStats, failure
from quartet_server.wire.errors import ServingError
from quartet_server.wire.rank_messages import StartEncode, StartGeneration, StartScore, StartVoicing

StartCommand = StartEncode | StartGeneration | StartScore | StartVoicing

CommandT_contra = TypeVar("CommandT_contra", bound=StartCommand, contravariant=True)
BatchT = TypeVar("BatchT")
ResultT = TypeVar("ResultT")


def not_finite(outputs: str) -> ServingError:
    """Returns the error for a request for which the model computed NaN or infinity."""
    message = (
        f"The model's {outputs} for this request are not finite (NaN or infinity). Its weights may be damaged, or its "
        "`dtype` too narrow for them."
    )
    return ServingError(500, message, code="non_finite_output")


class Runner(Protocol[CommandT_contra]):
    """The queue of one part of a model. It reports each request's progress, and its failure, as emitted events.

    A request that fails takes no other with it, unless they shared the pass that failed. The only exception that the
    loop expects from a runner is `StepOutOfMemoryError`, from `step`.
    """

    takes_commands_on_listener: ClassVar[bool] = False
    """Whether the thread that reads commands calls `submit` and `cancel`, so that they need not wait for a step."""

    has_short_steps: ClassVar[bool] = False
    """Whether its steps are short enough to run between two modules of another runner's pass.

    Such a step is never interrupted itself. Any other may be: between two of its modules the loop may call `feed`,
    `stats` and `busy_seconds`, but holds `submit` and `cancel` back until the step ends.
    """

    @property
    @abstractmethod
    def stats(self) -> RunnerStats:
        """The work that this runner has done, and what it holds now."""

    @abstractmethod
    def submit(self, command: CommandT_contra) -> None:
        """Queues the request that the command starts, or emits why it cannot be served."""

    def feed(self, request_id: int, item: FedItem) -> None:
        """Gives a request the next thing that it needs from another stage. An unknown request is ignored."""
        return

    @abstractmethod
    def cancel(self, request_id: int) -> None:
        """Drops a request and frees what it holds. A request that is unknown, or has ended, is ignored."""

    def admit(self) -> None:
        """Lets waiting requests in. The loop sends the events that this emits before the step, which may be long."""
        return

    @abstractmethod
    def step(self) -> bool:
        """Runs at most one pass, and returns whether there was anything to do.

        Raises `StepOutOfMemoryError` if the pass found no memory and can be tried again.
        """

    @abstractmethod
    def shrink(self) -> bool:
        """Makes the step that ran out of memory smaller, and returns whether it could.

        A step that is already as small as can be fails its request instead.
        """

    def busy_seconds(self) -> float:
        """Returns how long the oldest unfinished task of the runner's own threads has run, so that a hang is seen."""
        return 0.0


class BatchingRunner(Runner[CommandT_contra], Generic[CommandT_contra, BatchT, ResultT]):
    """A runner whose pass mixes requests and can be repeated, so that it survives running out of memory by halving.

    A subclass keeps each batch within `_batch_limit`, and runs it through `_attempt`.
    """

    def __init__(self, emit: Emit, stats: RunnerStats) -> None:
        self._emit = emit
        self._stats = stats
        self._batch_limit = BatchLimit()

    @property
    def stats(self) -> RunnerStats:
        return self._stats

    def shrink(self) -> bool:
        request_ids = self._oversized_batch()
        if not request_ids:
            return False
        self._batch_limit.halve(len(request_ids))
        if len(request_ids) > 1:
            return True
        self._fail(out_of_memory(), request_ids[0])
        return False

    def _attempt(self, batch: BatchT) -> ResultT | None:
        """Runs a batch, and returns None if it failed. Raises `StepOutOfMemoryError` if it is to be tried again."""
        try:
            result = self._run(batch)
        except Exception as error:
            if is_out_of_memory(error):
                self._put_back(batch)
                raise StepOutOfMemoryError from None
            self._fail_batch(error, batch)
            return None
        self._batch_limit.record_success()
        return result

    def _fail(self, error: Exception, *request_ids: int) -> None:
        """Ends these requests with an error, which is logged at most once."""
        event = failure(error)
        for request_id in request_ids:
            self.cancel(request_id)
            self._emit(request_id, event)

    @abstractmethod
    def _run(self, batch: BatchT) -> ResultT:
        """Runs the model's pass over a batch."""

    def _put_back(self, batch: BatchT) -> None:
        """Undoes what taking and running a batch changed, after it ran out of memory."""

    @abstractmethod
    def _fail_batch(self, error: Exception, batch: BatchT) -> None:
        """Deals with a batch that failed for any other reason than memory."""

    @abstractmethod
    def _oversized_batch(self) -> list[int]:
        """Returns the batch that ran out of memory, as the request's id for each unit that `_batch_limit` counts."""
