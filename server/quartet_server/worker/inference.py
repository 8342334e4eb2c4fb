"""The rank's inference thread: every load and every step, in one order."""

import gc
import logging
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

import torch
import transformers

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import WorkerSettings
from quartet_server.engine.encoding import EncoderQueue
from quartet_server.engine.events import Event
from quartet_server.engine.generator import Generator
from quartet_server.models.checkpoint import LoadError
from quartet_server.wire.messages import Failure
from quartet_server.worker.commands import (
    Close,
    Command,
    Feed,
    Load,
    Loaded,
    Notice,
    Refused,
    Started,
    StartEncode,
    StartGeneration,
    Update,
)
from quartet_server.worker.loading import Loader, Parts, return_freed_memory

log = logging.getLogger(__name__)

Inbox = SimpleQueue[Command | None]
"""None only wakes the thread."""


def serve(settings: WorkerSettings, inbox: Inbox, send: Callable[[Notice], None]) -> None:
    transformers.logging.disable_progress_bar()
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    if settings.device == "cuda" and not on_gpu:
        cause = "no CUDA device is visible" if torch.version.cuda else "this torch was built without CUDA"
        send(Refused(f"{settings.role} is set to device: cuda, but {cause}. Give it a GPU, or set device: cpu."))
        return
    device = torch.device("cuda:0" if on_gpu else "cpu")
    send(Started(str(device)))
    with torch.inference_mode():
        _Loop(settings, device, inbox, send).run()


class _Loop:
    def __init__(
        self, settings: WorkerSettings, device: torch.device, inbox: Inbox, send: Callable[[Notice], None]
    ) -> None:
        self._device = device
        self._inbox = inbox
        self._send = send
        self._loader = Loader(settings, device, wake=lambda: inbox.put(None), emit=self._emit)
        self._models: dict[str, Parts] = {}
        self._runners: list[EncoderQueue | Generator] = []
        self._owners: dict[int, EncoderQueue | Generator] = {}
        self._events: list[tuple[int, Event | Loaded]] = []

    def run(self) -> NoReturn:
        while True:
            self._obey(self._inbox.get())
            while self._turn():
                pass
            self._flush()

    def _turn(self) -> bool:
        """One step for each part that has work. What is said goes out before a step, which may be long."""
        worked = False
        for runner in list(self._runners):
            while not self._inbox.empty():
                self._obey(self._inbox.get())
                worked = True  # perhaps for a part whose turn has passed
            runner.admit()
            if self._events:
                self._flush()
            worked |= runner.step()
        return worked

    def _obey(self, command: Command | None) -> None:
        match command:
            case Load():
                self._load(command)
            case StartEncode(request_id, request, key):
                stage = Role.VISUAL if request.kind == "image" else Role.AUDIO
                queue = self._owners[request_id] = self._models[request.model].encoders[stage]
                queue.start(request_id, request, key)
            case StartGeneration(request_id, generation, route):
                if generator := self._models[generation.model].generator:
                    self._owners[request_id] = generator
                    generator.start(request_id, generation, route)
            case Feed(request_id, item):
                if isinstance(owner := self._owners.get(request_id), Generator):
                    owner.feed(request_id, item)
            case Close(request_id):
                if owner := self._owners.pop(request_id, None):
                    owner.cancel(request_id)

    def _load(self, command: Load) -> None:
        try:
            parts, loaded = self._loader.load(command.model, Path(command.folder))
        except LoadError as error:
            self._emit(command.id, Failure(503, str(error)))
        except Exception as error:
            log.exception('Model "%s" failed to load.', command.model)
            self._emit(command.id, Failure(503, f"{type(error).__name__}: {error}"))
        else:
            self._models[command.model] = parts
            self._runners += parts.by_name().values()
            self._emit(command.id, loaded)
        return_freed_memory(self._device)
        gc.freeze()  # a full collection of all that transformers imported would stall every stream
        self._flush()

    def _emit(self, request_id: int, event: Event | Loaded) -> None:
        self._events.append((request_id, event))

    def _flush(self) -> None:
        tallies = {
            model: {name: runner.tally for name, runner in parts.by_name().items()}
            for model, parts in self._models.items()
        }
        accelerator = None
        if self._device.type == "cuda":
            accelerator = torch.cuda.get_device_properties(self._device).total_memory, torch.cuda.memory_reserved()
        self._send(Update(self._events, tallies, accelerator))
        self._events = []
