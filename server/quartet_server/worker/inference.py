"""A group's inference thread, in its leading rank: every load and every step, in one order."""

import datetime
import threading
from queue import SimpleQueue
from typing import NoReturn

import msgspec
import torch
import transformers

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import WorkerSettings
from quartet_server.engine.encoding import EncoderQueue
from quartet_server.engine.generator import Generator
from quartet_server.engine.team import Team
from quartet_server.wire.channel import Channel
from quartet_server.wire.frames import frame
from quartet_server.wire.messages import Failure, Traces
from quartet_server.worker import commands
from quartet_server.worker.commands import Command, Outcome, Pong, Refused, Setup, Update
from quartet_server.worker.loading import DECODER, Loader, Parts
from quartet_server.worker.probe import Probe
from quartet_server.worker.vital import vital

# The supervisor judges what hangs, since it knows when a load is under way.
_COLLECTIVE_TIMEOUT = datetime.timedelta(days=1)


def serve(setup: Setup, group: int, rank: int, parent: Channel) -> None:
    transformers.logging.disable_progress_bar()
    settings = WorkerSettings.model_validate_json(setup.settings)
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available())
    if on_gpu and (reason := _missing_gpus(settings)):
        parent.send(frame(Refused(reason)))
        threading.Event().wait()  # or the parent might see another rank's exit before it has read the reason
    device = torch.device("cuda", group * settings.tensor_parallel + rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    team = Team(rank, settings.tensor_parallel, [Channel(fd) for fd in setup.peers])
    if team.size > 1:
        torch.distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=torch.distributed.FileStore(f"/proc/self/fd/{setup.rendezvous}", team.size),  # type: ignore[attr-defined]
            rank=rank,
            world_size=team.size,
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=device if on_gpu else None,
        )
    loader, probe = Loader(team, settings, device), Probe(team, device)
    with torch.inference_mode():
        if not team.leads:
            team.follow()
        loop = _Loop(loader, probe, parent, settings.stall_seconds)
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
    def __init__(self, loader: Loader, probe: Probe, parent: Channel, stall_seconds: float) -> None:
        self._loader = loader
        self._probe = probe
        self._parent = parent
        self._stall_seconds = stall_seconds
        self._inbox: SimpleQueue[Command | None] = SimpleQueue()
        """None only wakes the thread."""
        self._runners: dict[str, dict[str, EncoderQueue | Generator]] = {}
        self._encoding: dict[int, EncoderQueue] = {}
        self._generating: dict[int, Generator] = {}
        self._profiling: int | None = None
        self._events: list[tuple[int, Outcome]] = []

    def listen(self) -> NoReturn:
        """In a thread of its own, so that files are prepared, and dropped when cancelled, during a long pass."""
        decoder = msgspec.msgpack.Decoder(Command)
        while True:
            match command := decoder.decode(self._parent.receive()):
                case commands.StartEncode(request_id, request, key):
                    queue = self._runners[request.model][Role.VISUAL if request.kind == "image" else Role.AUDIO]
                    if isinstance(queue, EncoderQueue):
                        self._encoding[request_id] = queue
                        queue.start(request_id, request, key)
                case commands.Close(request_id) if request_id in self._encoding:
                    self._encoding.pop(request_id).cancel(request_id)
                case _:
                    self._inbox.put(command)

    def run(self) -> NoReturn:
        while True:
            self._obey(self._inbox.get())
            while self._turn():
                pass
            self._flush()

    def _all_runners(self) -> list[EncoderQueue | Generator]:
        return [runner for parts in self._runners.values() for runner in parts.values()]

    def _turn(self) -> bool:
        """One step for each part that has work. What is said goes out before a step, which may be long."""
        worked = False
        for runner in self._all_runners():
            while not self._inbox.empty():
                self._obey(self._inbox.get())
                worked = True  # perhaps for a part whose turn has passed
            if isinstance(runner, Generator):
                runner.admit()
            if self._events:
                self._flush()
            if runner.step():
                worked = True
                self._flush()
        return worked

    def _obey(self, command: Command | None) -> None:
        match command:
            case commands.Load(request_id, model, folder):
                if not isinstance(parts := self._loader.load(model, folder), Failure):
                    self._runners[model] = self._start(parts)
                self._emit(request_id, parts if isinstance(parts, Failure) else parts.loaded)
                self._flush()
            case commands.StartGeneration(request_id, generation, route, skip, stopped):
                if isinstance(generator := self._runners[generation.model][DECODER], Generator):
                    self._generating[request_id] = generator
                    generator.observe(stopped)
                    generator.start(request_id, generation, route, skip)
            case commands.Feed(request_id, item) if request_id in self._generating:
                self._generating[request_id].feed(request_id, item)
            case commands.Close(request_id) if request_id in self._generating:
                self._generating.pop(request_id).cancel(request_id)
            case commands.StartProfile(request_id):
                self._probe.start_profile()
                self._profiling = request_id
                self._emit(request_id, commands.Profiling())
            case commands.StopProfile(request_id) | commands.Close(request_id) if request_id == self._profiling:
                self._profiling = None
                traces = self._probe.stop_profile()
                self._emit(request_id, Traces({f"rank{rank}": trace for rank, trace in enumerate(traces)}))
            case commands.Ping():
                queues = [runner for runner in self._all_runners() if isinstance(runner, EncoderQueue)]
                if any(queue.busy_seconds() > self._stall_seconds for queue in queues):
                    raise TimeoutError(f"Preparing or storing a file has taken over {self._stall_seconds:g} seconds.")
                self._parent.send(frame(Pong(self._probe.accelerators())))

    def _start(self, parts: Parts) -> dict[str, EncoderQueue | Generator]:
        runners: dict[str, EncoderQueue | Generator] = {
            stage.value: EncoderQueue(encoder, size, lambda: self._inbox.put(None), self._emit_at_once)
            for stage, (encoder, size) in parts.encoders.items()
        }
        return runners | ({DECODER: Generator(*parts.decoder, self._emit)} if parts.decoder else {})

    def _emit(self, request_id: int, event: Outcome) -> None:
        self._events.append((request_id, event))

    def _emit_at_once(self, request_id: int, event: Outcome) -> None:
        self._parent.send(frame(Update([(request_id, event)])))

    def _flush(self) -> None:
        tallies = {model: {name: it.tally for name, it in parts.items()} for model, parts in self._runners.items()}
        self._parent.send(frame(Update(self._events, tallies)))
        self._events = []
