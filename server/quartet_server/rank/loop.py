"""A group's inference thread, in its leading rank: every load and every step, in one order."""

import datetime
import threading
import time
from collections import Counter
from contextlib import nullcontext
from queue import SimpleQueue
from typing import Literal, NoReturn

import msgspec
import torch
import transformers
from torch.nn.modules.module import register_module_forward_hook

from quartet_server.contract.settings import WorkerSettings
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.encoder_runner import EncoderRunner
from quartet_server.engine.generation.generator import Generator
from quartet_server.engine.oom import StepOutOfMemoryError
from quartet_server.engine.pooling_runner import PoolingRunner
from quartet_server.engine.vocoder_runner import VocoderRunner
from quartet_server.rank.loader import Loader
from quartet_server.rank.plan import DECODER, SCORER, VOCODER
from quartet_server.rank.profiling import Probe
from quartet_server.rank.runners import Outlets, Runners
from quartet_server.rank.vital import vital
from quartet_server.runtime import heap
from quartet_server.wire import rank_messages
from quartet_server.wire.channel import Channel
from quartet_server.wire.frames import frame
from quartet_server.wire.messages import ENCODER_STAGES, KvChunk, Traces
from quartet_server.wire.rank_messages import Command, Done, Outcome, Pong, Refused, Setup, Update

# The supervisor judges what hangs, since it knows when a load is under way.
_COLLECTIVE_TIMEOUT = datetime.timedelta(days=1)
# What the pod is asked for when a step runs out of memory. After these, the batch is halved until it is one request.
_REMEDIES: tuple[Literal["release", "evict"], ...] = ("release", "evict")
SLICE_SECONDS = 0.04
_BETWEEN_MODULES = (rank_messages.StartGeneration, rank_messages.Feed, rank_messages.Close, rank_messages.Ping)


def serve(setup: Setup, group: int, rank: int, parent: Channel) -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.disable_default_handler()
    transformers.logging.enable_propagation()
    settings = WorkerSettings.model_validate_json(setup.settings)
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available())
    if on_gpu and (reason := _missing_gpus(settings)):
        parent.send(frame(Refused(reason)))
        threading.Event().wait()  # or the parent might see another rank's exit before it has read the reason
    device = torch.device("cuda", group * settings.tensor_parallel + rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    tp_group = TensorParallelGroup(rank, settings.tensor_parallel, [Channel(fd) for fd in setup.peers])
    if tp_group.size > 1:
        torch.distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=torch.distributed.FileStore(f"/proc/self/fd/{setup.rendezvous}", tp_group.size),  # type: ignore[attr-defined]
            rank=rank,
            world_size=tp_group.size,
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=device if on_gpu else None,
        )
    loader, probe = Loader(tp_group, settings, device), Probe(tp_group, device)
    with torch.inference_mode():
        if not tp_group.leads:
            tp_group.follow()
        loop = _Loop(settings, loader, probe, parent, on_gpu)
        threading.Thread(target=vital()(loop.listen), name="listen", daemon=True).start()
        loop.run()


def _missing_gpus(settings: WorkerSettings) -> str | None:
    wanted, visible = settings.data_parallel * settings.tensor_parallel, torch.cuda.device_count()
    if not visible:
        cause = "no CUDA device is visible" if torch.version.cuda else "this torch was built without CUDA"
        return f"{settings.role} is set to device: cuda, but {cause}. Give it a GPU, or set device: cpu."
    if visible < wanted:
        return f"{settings.role} needs {wanted} GPUs for dataParallel x tensorParallel, and sees {visible}."
    return None


class _Loop:
    """No local variable may keep a runner while a command is obeyed, since that command may be to free it."""

    def __init__(self, settings: WorkerSettings, loader: Loader, probe: Probe, parent: Channel, on_gpu: bool) -> None:
        self._loader = loader
        self._probe = probe
        self._parent = parent
        self._stall_seconds = settings.stall_seconds
        self._inbox: SimpleQueue[Command | None] = SimpleQueue()
        """None only wakes the thread."""
        self._runners = Runners(
            loader, settings, Outlets(self._emit, self._emit_at_once, lambda: self._inbox.put(None))
        )
        self._encoding: dict[int, EncoderRunner] = {}
        self._owners: dict[int, Generator | PoolingRunner | VocoderRunner] = {}
        self._profiling: int | None = None
        self._last_beat = self._last_turn = 0.0
        self._sharing = settings.tensor_parallel == 1 and not on_gpu
        """Streams get steps inside other parts' passes. Other ranks could not follow, and a GPU is quick anyway."""
        self._deferred: list[Command] = []
        self._littered = False
        """A large pass has run since the heap was last trimmed."""
        self._events: list[tuple[int, Outcome]] = []
        self._rungs: Counter[tuple[str, str]] = Counter()
        """How often in a row each part has run out of memory."""
        self._starved: set[tuple[str, str]] = set()

    def listen(self) -> NoReturn:
        """In a thread of its own, so that files are prepared, and dropped when cancelled, during a long pass."""
        decoder = msgspec.msgpack.Decoder(Command)
        while True:
            self._hear(decoder.decode(self._parent.receive()))

    def _hear(self, command: Command) -> None:
        match command:
            case rank_messages.StartEncode(request_id, request, key):
                queue = self._runners.find(request.model, ENCODER_STAGES[request.kind])
                if isinstance(queue, EncoderRunner):
                    self._encoding[request_id] = queue
                    queue.start(request_id, request, key)
            case rank_messages.Close(request_id) if request_id in self._encoding:
                self._encoding.pop(request_id).cancel(request_id)
            case _:
                self._inbox.put(command)

    def run(self) -> NoReturn:
        while True:
            self._obey(self._inbox.get())
            while self._turn() or self._deferred:
                pass
            self._flush()
            if self._littered:
                self._littered = False
                heap.trim()

    def _turn(self) -> bool:
        """One step for each part that has work."""
        worked = False
        for place in self._runners.places():
            while self._deferred or not self._inbox.empty():
                self._obey(self._deferred.pop() if self._deferred else self._inbox.get())
                worked = True  # perhaps for a part whose turn has passed
            worked |= place not in self._starved and self._step(place)
        return worked

    def _step(self, place: tuple[str, str]) -> bool:
        """What is said goes out before the step, which may be long."""
        if (runner := self._runners.find(*place)) is None:
            return False
        if isinstance(runner, Generator):
            runner.admit()
        if self._events:
            self._flush()
        self._last_turn = time.monotonic()
        try:
            with nullcontext() if isinstance(runner, Generator) else register_module_forward_hook(self._beat):
                worked = runner.step()
        except StepOutOfMemoryError:
            self._rungs[place] += 1
            if (rung := self._rungs[place]) <= len(_REMEDIES):
                self._starved.add(place)
                self._parent.send(frame(rank_messages.OutOfMemory(*place, _REMEDIES[rung - 1])))
            elif not runner.shrink():
                del self._rungs[place]
            return True
        self._rungs.pop(place, None)
        if worked:
            self._littered |= not isinstance(runner, Generator)
            self._flush()
        return worked

    def _beat(self, *_: object) -> None:
        """Between two modules of a pass, which can take longer than a stream should wait, or than a stall may."""
        if self._sharing and time.monotonic() - self._last_turn > SLICE_SECONDS:
            self._serve_streams()
        if time.monotonic() - self._last_beat > self._stall_seconds / 8:
            self._last_beat = time.monotonic()
            self._flush()

    def _serve_streams(self) -> None:
        """A command that might take away the model whose pass this is waits for its end, as do all behind it."""
        self._sharing = False
        while not self._deferred and not self._inbox.empty():
            if isinstance(command := self._inbox.get(), _BETWEEN_MODULES) and not self._ends_a_pass(command):
                self._obey(command)
            elif command is not None:
                self._deferred.append(command)
        for place in self._runners.places():
            if place[1] == DECODER and place not in self._starved:
                self._step(place)
        self._sharing, self._last_turn = True, time.monotonic()

    def _ends_a_pass(self, command: Command) -> bool:
        return isinstance(command, rank_messages.Close) and isinstance(
            self._owners.get(command.id), PoolingRunner | VocoderRunner
        )

    def _obey(self, command: Command | None) -> None:
        match command:
            case rank_messages.StartGeneration(request_id, generation, handoff, skip, stopped):
                if isinstance(generator := self._runners.find(generation.model, DECODER), Generator):
                    self._owners[request_id] = generator
                    generator.observe(stopped)
                    generator.start(request_id, generation, handoff, skip)
            case rank_messages.StartScore(request_id, request):
                if isinstance(queue := self._runners.find(request.model, SCORER), PoolingRunner):
                    self._owners[request_id] = queue
                    queue.start(request_id, request)
            case rank_messages.StartVoicing(request_id, model, source):
                if isinstance(voices := self._runners.find(model, VOCODER), VocoderRunner):
                    self._owners[request_id] = voices
                    voices.start(request_id, source)
            case rank_messages.Feed(request_id, item):
                if isinstance(owner := self._owners.get(request_id), Generator | VocoderRunner):
                    owner.feed(request_id, item)
            case rank_messages.Close(request_id) if request_id in self._owners:
                self._owners.pop(request_id).cancel(request_id)
            case rank_messages.Retry(model, part):
                self._starved.discard((model, part))
            case rank_messages.Inspect(request_id, entry, folder):
                self._answer(request_id, self._loader.inspect(entry, folder))
            case rank_messages.Load(request_id):
                self._answer(request_id, self._runners.load(command))
            case rank_messages.Open(request_id):
                self._answer(request_id, self._runners.open(command))
            case rank_messages.Release(request_id, model):
                self._answer(request_id, self._runners.release(model))
            case rank_messages.Unload(request_id, model):
                self._answer(request_id, self._runners.unload(model))
            case rank_messages.StartProfile(request_id):
                self._probe.start_profile()
                self._profiling = request_id
                self._emit(request_id, Done())
            case rank_messages.StopProfile(request_id) | rank_messages.Close(request_id) if (
                request_id == self._profiling
            ):
                self._profiling = None
                traces = self._probe.stop_profile()
                self._emit(request_id, Traces({f"rank{rank}": trace for rank, trace in enumerate(traces)}))
            case rank_messages.Ping():
                queues = (self._runners.find(*place) for place in self._runners.places())
                if any(it.busy_seconds() > self._stall_seconds for it in queues if isinstance(it, EncoderRunner)):
                    raise TimeoutError(f"Preparing or storing a file has taken over {self._stall_seconds:g} seconds.")
                self._parent.send(frame(Pong(self._probe.accelerators())))

    def _answer(self, request_id: int, outcome: Outcome) -> None:
        """With the memory as it now is."""
        self._parent.send(frame(Pong(self._probe.accelerators())))
        self._emit(request_id, outcome)
        self._flush()

    def _emit(self, request_id: int, event: Outcome) -> None:
        self._events.append((request_id, event))
        if isinstance(event, KvChunk):  # a cached prefix comes all in one step, and may be gigabytes
            self._flush()

    def _emit_at_once(self, request_id: int, event: Outcome) -> None:
        self._parent.send(frame(Update([(request_id, event)])))

    def _flush(self) -> None:
        self._parent.send(frame(Update(self._events, self._runners.runner_stats())))
        self._events = []
