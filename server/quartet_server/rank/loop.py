"""The loop of a replica's leading rank, which puts every change to a model and every step in one order.

Two threads share the work. The *listener* reads the worker's commands and queues them. The *inference thread* sleeps
until there is one, and then takes turns until nothing is left to do. In a turn it gives each runner one step, and
before each step it handles the commands that have come. Runners emit events, which go to the worker in one `Update`.

Four things complicate that.

**Loads.** An inspection or a load is only begun by its command. A third thread reads the files, and wakes the loop,
which commits the load between two steps and answers.

**Long passes.** On a CPU, an encoder's pass can take seconds, which would stall every stream. So such a pass runs with
a hook that torch calls after each module. From there the loop steps the runners that have short steps, handles the
commands that are safe in the middle of a pass, and shows the worker that the rank is alive.

**Running out of memory.** A step that runs out changes nothing, and is tried again at rising retry levels. First the
worker is asked to release what it can, then to evict idle models, and meanwhile that runner waits for `Retry` while the
others go on. After that the runner halves its batch, until a single request has failed.

**Freeing.** A command may release a KV pool or unload a model, and its answer reports the memory as free. So no local
variable may refer to a runner while such a command is handled. That is why the loop passes keys around, and looks each
runner up only for as long as it uses it.
"""

import threading
import time
from collections import Counter
from contextlib import nullcontext
from itertools import chain
from queue import SimpleQueue
from typing import Any, Literal, NoReturn

import msgspec
from torch.nn.modules.module import register_module_forward_hook

from quartet_server.contract.settings import WorkerSettings
from quartet_server.engine.oom import StepOutOfMemoryError
from quartet_server.engine.runner import Runner, StartCommand
from quartet_server.models.family import DECODER
from quartet_server.rank.load_queue import LoadQueue
from quartet_server.rank.loader import Loader
from quartet_server.rank.outbox import Outbox
from quartet_server.rank.profiling import RankProfiler
from quartet_server.rank.runners import PartKey, RunnerCallbacks, Runners, addressed_part
from quartet_server.runtime import heap
from quartet_server.wire import rank_messages
from quartet_server.wire.channel import Channel
from quartet_server.wire.frames import frame
from quartet_server.wire.messages import KvChunk, Traces
from quartet_server.wire.rank_messages import Command, Done, Outcome, Pong, Update

_REMEDIES: tuple[Literal["release", "evict"], ...] = ("release", "evict")
"""What the worker is asked to do at the first retry levels of a step that ran out of memory."""

_ALWAYS_SAFE = (
    rank_messages.Feed,
    rank_messages.Ping,
    rank_messages.InspectModel,
    rank_messages.LoadModel,
    rank_messages.InspectAdapter,
    rank_messages.LoadAdapter,
)
"""The commands that may be handled in the middle of any pass."""

TIME_SLICE_SECONDS = 0.04
"""How long a long pass may run before the runners with short steps get a step."""

HEARTBEATS_PER_STALL = 8
"""How many updates a long pass sends in the time after which the worker would take the rank to have stalled."""


class InterleavingError(BaseException):
    """The loop's own work failed in the middle of a pass.

    This is not an `Exception`, so that the pass's runner does not blame its requests: the rank exits, as it would have
    if the same had happened between two steps.
    """


class RankLoop:
    """Handles the worker's commands and steps the runners. It knows them only through the `Runner` protocol."""

    def __init__(
        self, settings: WorkerSettings, loader: Loader, profiler: RankProfiler, parent: Channel, on_gpu: bool
    ) -> None:
        self._profiler = profiler
        self._parent = parent
        self._stall_seconds = settings.stall_seconds
        self.runners = Runners(loader, settings, RunnerCallbacks(self._emit, self._emit_from_any_thread, self._wake))
        self._adapters = loader.adapters
        self._loads = LoadQueue(loader, self._wake)
        self._adapter_loads = LoadQueue(loader, self._wake, of_adapters=True)

        self._inbox: SimpleQueue[Command | None] = SimpleQueue()
        """The commands for the inference thread. None only wakes it."""
        self._held_command: Command | None = None
        """A command that came in the middle of a pass and must wait for its end, as must all behind it in the inbox."""
        self._runner_by_request: dict[int, Runner[Any]] = {}
        """The runner of each request that is not yet closed."""
        self._listener_runner_by_request: dict[int, Runner[Any]] = {}
        """The same for the requests that the listener started. Only the listener uses it."""
        self._outbox = Outbox()

        # Other ranks could not follow a step inside a pass, and a GPU is quick anyway.
        self._may_interleave = settings.tensor_parallel == 1 and not on_gpu
        self._inference_thread = threading.get_ident()
        self._slice_started_at = 0.0
        self._last_heartbeat_at = 0.0
        self._needs_trimming = False
        """Whether a long pass has run since the heap was last trimmed."""

        self._retry_levels: Counter[PartKey] = Counter()
        """How many times in a row each part has run out of memory."""
        self._awaiting_retry: set[PartKey] = set()
        self._profile_request_id: int | None = None

    # The listener thread.

    def listen(self) -> NoReturn:
        """Reads the worker's commands, on a thread of its own."""
        decoder = msgspec.msgpack.Decoder(Command)
        while True:
            self.receive(decoder.decode(self._parent.receive()))

    def receive(self, command: Command) -> None:
        """Queues a command for the inference thread, unless it is for a runner that takes it on this one."""
        if isinstance(command, StartCommand):
            runner = self.runners.find_for_listener(addressed_part(command))
            if runner is not None:
                self._listener_runner_by_request[command.id] = runner
                runner.submit(command)
                return
        elif isinstance(command, rank_messages.Close) and command.id in self._listener_runner_by_request:
            self._listener_runner_by_request.pop(command.id).cancel(command.id)
            return
        self._inbox.put(command)

    # The inference thread: turns and steps.

    def run(self) -> NoReturn:
        while True:
            self.run_until_idle()

    def run_until_idle(self) -> None:
        """Sleeps until there is a command or a runner wakes it, and then works until no runner has anything to do."""
        self._handle(self._inbox.get())
        while self._turn() or self._held_command is not None:
            pass
        self._flush(everything=True)
        if self._needs_trimming:
            self._needs_trimming = False
            heap.trim()

    def _turn(self) -> bool:
        """Gives each runner one step, and returns whether there may be more to do."""
        worked = False
        for key in self.runners.part_keys():
            worked |= self._handle_waiting_commands()  # one may bring work for a runner whose step has passed
            if key not in self._awaiting_retry:
                worked |= self._step(key)
        return worked

    def _handle_waiting_commands(self) -> bool:
        """Handles the commands that have come, in order, and returns whether there were any."""
        held_command = self._held_command
        handled = held_command is not None
        if handled:
            self._held_command = None
            self._handle(held_command)
        while not self._inbox.empty():
            self._handle(self._inbox.get())
            handled = True
        return handled

    def _step(self, key: PartKey) -> bool:
        """Steps one runner, and returns whether it had anything to do."""
        runner = self.runners.find(key)
        if runner is None:  # a command has removed it since the turn began
            return False
        runner.admit()
        if self._outbox.due:
            self._flush()  # before the step, which may be long
        self._slice_started_at = time.monotonic()
        try:
            with nullcontext() if runner.has_short_steps else register_module_forward_hook(self._between_modules):
                worked = runner.step()
        except StepOutOfMemoryError:
            self._raise_retry_level(key, runner)
            return True
        self._retry_levels.pop(key, None)
        if worked:
            self._needs_trimming |= not runner.has_short_steps
            self._flush()
        return worked

    def _raise_retry_level(self, key: PartKey, runner: Runner[Any]) -> None:
        """Tries the next remedy for a runner whose step ran out of memory."""
        self._retry_levels[key] += 1
        level = self._retry_levels[key]
        if level <= len(_REMEDIES):
            self._awaiting_retry.add(key)
            self._parent.send(frame(rank_messages.OutOfMemory(*key, _REMEDIES[level - 1])))
        elif not runner.shrink():
            del self._retry_levels[key]  # that request has failed, and the next gets every remedy again

    # The inference thread, in the middle of a long pass.

    def _between_modules(self, *_: object) -> None:
        """Runs after each module of a pass that may outlast a time slice, or even the worker's limit on a stall."""
        if threading.get_ident() != self._inference_thread:  # torch's hook is global, and a load may run modules too
            return
        try:
            if self._may_interleave and time.monotonic() - self._slice_started_at > TIME_SLICE_SECONDS:
                self._interleave()
            if time.monotonic() - self._last_heartbeat_at > self._stall_seconds / HEARTBEATS_PER_STALL:
                self._last_heartbeat_at = time.monotonic()
                self._flush()
        except Exception as error:
            raise InterleavingError from error

    def _interleave(self) -> None:
        """Handles commands up to the first that is unsafe now, and gives a step to each runner with short steps."""
        self._may_interleave = False  # the hook is also called for the modules of the steps below
        while self._held_command is None and not self._inbox.empty():
            command = self._inbox.get()
            if self._is_safe_during_a_pass(command):
                self._handle(command)
            else:
                self._held_command = command
        for key in self.runners.part_keys_with_short_steps():
            if key not in self._awaiting_retry:
                self._step(key)
        self._may_interleave = True
        self._slice_started_at = time.monotonic()

    def _is_safe_during_a_pass(self, command: Command | None) -> bool:
        """Tells whether a command is sure to leave alone the model, and the requests, of the pass that is under way."""
        if isinstance(command, StartCommand):
            runner = self.runners.find(addressed_part(command))
        elif isinstance(command, rank_messages.Close):
            runner = self._runner_by_request.get(command.id)
        else:
            return command is None or isinstance(command, _ALWAYS_SAFE)
        return runner is None or runner.has_short_steps  # one with short steps is never the one that was interrupted

    # The inference thread: commands.

    def _handle(self, command: Command | None) -> None:
        if isinstance(command, StartCommand):
            self._start_request(command)
            return
        match command:
            case rank_messages.Feed(request_id, item) if request_id in self._runner_by_request:
                self._runner_by_request[request_id].feed(request_id, item)
            case rank_messages.Close(request_id) if request_id in self._runner_by_request:
                self._runner_by_request.pop(request_id).cancel(request_id)
                self._outbox.forget(request_id)
            case rank_messages.Retry(model, part):
                self._awaiting_retry.discard((model, part))
            case rank_messages.InspectModel() | rank_messages.LoadModel() | rank_messages.InspectAdapter():
                self._loads.begin(command)
            case rank_messages.LoadAdapter():
                self._adapter_loads.begin(command)
            case rank_messages.UnloadAdapter(model, fingerprint):
                self._adapters.unload(model, fingerprint)
                self._send_pong()
            case None:
                self._finish_loads()
            case rank_messages.AllocatePool(request_id):
                self._answer(request_id, self.runners.open(command))
            case rank_messages.ReleaseModel(request_id, model):
                self._answer(request_id, self.runners.release(model))
            case rank_messages.UnloadModel(request_id, model):
                self._cancel_generations(model)
                self._answer(request_id, self.runners.unload(model))
            case rank_messages.ParkModel(_, model):
                self._cancel_generations(model)
                self.runners.remove_all(model)
                self._loads.begin(command)
            case rank_messages.DropHostCopy(request_id, model):
                self._answer(request_id, self.runners.drop_host_copy(model))
            case rank_messages.WarmUp(request_id, model):
                self._answer(request_id, self.runners.warm_up(model))
            case rank_messages.StartProfile(request_id):
                self._profiler.start_profile()
                self._profile_request_id = request_id
                self._emit(request_id, Done())
            case rank_messages.StopProfile(request_id) | rank_messages.Close(request_id):
                self._stop_profile(request_id)
            case rank_messages.Barrier(request_id):
                self._emit(request_id, Done())
                self._flush()
            case rank_messages.Ping():
                self._check_other_threads()
                self._send_pong()

    def _finish_loads(self) -> None:
        for request_id, outcome in chain(self._loads.finished(), self._adapter_loads.finished()):
            self.runners.add_loaded_models()
            self._answer(request_id, outcome)

    def _check_other_threads(self) -> None:
        """Raises, which ends the rank, if one of its threads has hung."""
        if self.runners.longest_busy_seconds() > self._stall_seconds:
            raise TimeoutError(f"Preparing or storing a file has taken over {self._stall_seconds:g} seconds.")
        self._finish_loads()
        self._loads.check_progress()
        self._adapter_loads.check_progress()

    def _start_request(self, command: StartCommand) -> None:
        runner = self.runners.find(addressed_part(command))
        if runner is not None:
            self._runner_by_request[command.id] = runner
            runner.submit(command)

    def _cancel_generations(self, model: str) -> None:
        """A model that has failed elsewhere goes with its requests. Their hand-offs must end first."""
        generator = self.runners.find((model, DECODER))
        for request_id in [key for key, runner in self._runner_by_request.items() if runner is generator]:
            self._runner_by_request.pop(request_id).cancel(request_id)

    def _stop_profile(self, request_id: int) -> None:
        """Ends the profile, if this is the request that started it."""
        if request_id != self._profile_request_id:
            return
        self._profile_request_id = None
        traces = self._profiler.stop_profile()
        self._emit(request_id, Traces({f"rank{rank}": trace for rank, trace in enumerate(traces)}))

    # What goes to the worker.

    def _answer(self, request_id: int, outcome: Outcome) -> None:
        """Answers a command about a model. A `Pong` goes first, so that the worker sees the memory as it now is."""
        self._send_pong()
        self._emit(request_id, outcome)
        self._flush()

    def _send_pong(self) -> None:
        self._parent.send(frame(Pong(self._profiler.accelerators())))

    def _emit(self, request_id: int, event: Outcome) -> None:
        self._outbox.add(request_id, event)
        if isinstance(event, KvChunk):  # a cached prefix comes all in one step, and may be gigabytes
            self._flush()

    def _flush(self, *, everything: bool = False) -> None:
        """Sends the events so far, with every runner's stats. Even with no events, that shows the rank to be alive."""
        self._parent.send(frame(Update(self._outbox.take(everything=everything), self.runners.stats())))

    def _emit_from_any_thread(self, request_id: int, event: Outcome) -> None:
        self._parent.send(frame(Update([(request_id, event)])))

    def _wake(self) -> None:
        self._inbox.put(None)
