"""Making sound in the audio stage: from a talker's frames as they come, or straight from text."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from torch import Tensor

from quartet_server.engine.fair_queue import FairQueue, claimant_of
from quartet_server.engine.generation.talker import unpack_latents
from quartet_server.engine.oom import is_out_of_memory, out_of_memory
from quartet_server.engine.runner import Runner
from quartet_server.wire.claim import Caller
from quartet_server.wire.engine_events import Admitted, Emit, FedItem, Handoff, RunnerStats, failure
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Paused, Read, Tokens
from quartet_server.wire.rank_messages import StartVoicing

# The first pass takes one frame, so that sound starts at once. Each later pass takes as many frames as came before it,
# up to this many. The cuts never depend on timing, so neither do the samples.
MAX_FRAMES_PER_PASS = 4


@runtime_checkable
class Codec(Protocol):
    """A vocoder that turns a talker's latents into samples, a few frames at a time."""

    weight_bytes: int
    latent_size: int

    def stream(self) -> Callable[[Tensor], Tensor]:
        """Returns a function from one utterance's next latents to its next samples. It holds that utterance's state."""


@runtime_checkable
class Synthesizer(Protocol):
    """A vocoder that needs no talker: it turns a text into samples in one pass."""

    weight_bytes: int

    def read(self, request: Read) -> Tensor: ...


@dataclass
class _Reading:
    """A request to a `Synthesizer`."""

    id: int
    claimant: str
    caller: Caller
    synthesizer: Synthesizer
    request: Read
    is_ready = True

    def run(self) -> Tokens:
        return Tokens([], "stop", sound=_pack_samples(self.synthesizer.read(self.request)))


@dataclass
class _Utterance:
    """A request to a `Codec`, which is fed its frames as the talker generates them."""

    latent_size: int
    decode: Callable[[Tensor], Tensor]
    replayed_latents: list[bytes]
    """Latents whose sound another pod has already given. They only bring the codec's state to where it was."""
    decoded_frames: int = 0
    frames: list[Tokens] = field(default_factory=list)
    """The frames that have come, and are not yet decoded."""
    paused: bool = False
    """Whether the talker has been paused, so that no more frames will come."""

    @property
    def frames_per_pass(self) -> int:
        return max(1, min(self.decoded_frames, MAX_FRAMES_PER_PASS))

    @property
    def is_ready(self) -> bool:
        """Whether the next pass has all the frames that it will get."""
        if self.replayed_latents or self.paused:
            return True
        return len(self.frames) >= self.frames_per_pass or any(frame.finish for frame in self.frames)

    def run(self) -> Tokens | Paused | None:
        """Runs one pass, and returns the event to emit. A pass over replayed latents has none."""
        count = self.frames_per_pass
        if self.replayed_latents:
            self._decode(self.replayed_latents[:count])
            del self.replayed_latents[:count]
            return None
        if not self.frames:
            return Paused()
        frames = self.frames[:count]
        del self.frames[:count]  # before the pass, during which more frames may be fed
        ids = [frame.ids[0] for frame in frames]
        latents = [frame.latents[0] for frame in frames]
        return Tokens(ids, frames[-1].finish, latents=latents, sound=_pack_samples(self._decode(latents)))

    def _decode(self, latents: list[bytes]) -> Tensor:
        self.decoded_frames += len(latents)
        return self.decode(unpack_latents(latents, self.latent_size))


class VocoderRunner(Runner[StartVoicing]):
    """Emits `Admitted` for a request, then its sound as `Tokens`. Requests take turns, each with a pass of its own.

    A text waits until its pass is next. A talker's utterance is admitted at once, since decode has admitted it.
    """

    def __init__(self, vocoder: Codec | Synthesizer, emit: Emit) -> None:
        self._vocoder = vocoder
        self._emit = emit
        self._waiting: FairQueue[_Reading] = FairQueue()
        self._last_claimant = ""
        self._last_turns: dict[Caller, int] = {}
        self._turns = itertools.count(1)
        self._requests: dict[int, _Reading | _Utterance] = {}
        self._stats = RunnerStats()

    @property
    def stats(self) -> RunnerStats:
        return self._stats

    def submit(self, command: StartVoicing) -> None:
        """The source is a text for a `Synthesizer`, or for a `Codec` the latents that have been heard already."""
        source = command.source
        vocoder = self._vocoder
        if isinstance(source, Read) and isinstance(vocoder, Synthesizer):
            reading = _Reading(command.id, claimant_of(command.id, command.claimant), command.caller, vocoder, source)
            self._waiting.add(reading.id, reading, reading.claimant, len(source.text), caller=reading.caller)
        elif isinstance(source, list) and isinstance(vocoder, Codec):
            self._requests[command.id] = _Utterance(vocoder.latent_size, vocoder.stream(), list(source))
            self._emit(command.id, Admitted(Handoff.NONE, 0, []))
        else:
            self._emit(command.id, failure(ServingError(400, "The model does not speak in this way.")))

    def admit(self) -> None:
        if self._requests:
            return
        # Whoever had the last pass lets the others go first.
        reading = self._waiting.take({self._last_claimant: 1}, lambda: self._last_turns)
        if reading is not None:
            self._last_claimant = reading.claimant
            self._last_turns[reading.caller] = next(self._turns)
            self._requests[reading.id] = reading
            self._emit(reading.id, Admitted(Handoff.NONE, 0, []))

    def feed(self, request_id: int, item: FedItem) -> None:
        """Takes a talker's next frame, or its `Paused`. This may be called between two modules of a pass."""
        utterance = self._requests.get(request_id)
        if not isinstance(utterance, _Utterance):
            return
        if isinstance(item, Tokens):
            utterance.frames.append(item)
        else:
            utterance.paused = True

    def cancel(self, request_id: int) -> None:
        self._waiting.remove(request_id)
        self._requests.pop(request_id, None)

    def step(self) -> bool:
        request_id = next((request_id for request_id, request in self._requests.items() if request.is_ready), None)
        if request_id is None:
            return False
        request = self._requests[request_id]
        try:
            event = request.run()
        except Exception as error:
            # A pass changes its utterance's state, so it cannot be tried again, even if it only lacked memory.
            self._emit(request_id, failure(out_of_memory() if is_out_of_memory(error) else error))
            return True
        finally:
            del self._requests[request_id]  # only now, so that `feed` finds it during the pass
        self._stats.steps += 1
        goes_on = event is None or (isinstance(event, Tokens) and not event.finish)
        if goes_on:
            self._requests[request_id] = request  # at the back of the queue
        if event is not None:
            self._emit(request_id, event)
        return True

    def shrink(self) -> bool:
        """There is never a step to shrink: a pass is one request, and `step` fails it if memory runs out."""
        return False


def _pack_samples(samples: Tensor) -> bytes:
    return samples.float().cpu().numpy().astype("<f4").tobytes()
