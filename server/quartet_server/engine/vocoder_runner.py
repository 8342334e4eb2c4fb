"""Making sound in the audio stage: from a talker's frames as they come, or from text."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from torch import Tensor

from quartet_server.engine.generation.talker import unpack_latents
from quartet_server.engine.oom import is_out_of_memory, out_of_memory
from quartet_server.wire.engine_events import Admitted, Emit, Handoff, RunnerStats, failure
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Paused, Read, Tokens

# The first pass takes one frame, so that sound starts at once, and each later one as many as came before it. The cuts
# never depend on timing, so neither do the samples.
MOST_FRAMES = 4


@runtime_checkable
class Codec(Protocol):
    weight_bytes: int
    latent_size: int

    def stream(self) -> Callable[[Tensor], Tensor]:
        """From one utterance's next latents to its next samples. The function holds all of that utterance's state."""


@runtime_checkable
class Reader(Protocol):
    weight_bytes: int

    def read(self, request: Read) -> Tensor: ...


@dataclass
class _Reading:
    reader: Reader
    request: Read
    ready = True

    def run(self) -> Tokens:
        return Tokens([], "stop", sound=_packed(self.reader.read(self.request)))


@dataclass
class _Utterance:
    size: int
    decode: Callable[[Tensor], Tensor]
    heard: list[bytes]
    """Latents whose sound another pod has given. They only bring the codec to where it was."""
    voiced: int = 0
    frames: list[Tokens] = field(default_factory=list)
    paused: bool = False

    @property
    def wanted(self) -> int:
        return max(1, min(self.voiced, MOST_FRAMES))

    @property
    def ready(self) -> bool:
        return bool(self.heard or self.paused or self.frames[self.wanted - 1 :] or any(it.finish for it in self.frames))

    def run(self) -> Tokens | Paused | None:
        count = self.wanted
        if self.heard:
            self._voice(self.heard[:count])
            del self.heard[:count]
            return None
        if not self.frames:
            return Paused()
        frames, self.frames = self.frames[:count], self.frames[count:]
        ids, latents = [it.ids[0] for it in frames], [it.latents[0] for it in frames]
        return Tokens(ids, frames[-1].finish, latents=latents, sound=_packed(self._voice(latents)))

    def _voice(self, latents: list[bytes]) -> Tensor:
        self.voiced += len(latents)
        return self.decode(unpack_latents(latents, self.size))


class VocoderRunner:
    """Requests take turns at a pass. `feed` may be called from inside one, between two of its modules."""

    def __init__(self, vocoder: Codec | Reader, emit: Emit) -> None:
        self._vocoder = vocoder
        self._emit = emit
        self._requests: dict[int, _Reading | _Utterance] = {}
        self.stats = RunnerStats()

    def start(self, request_id: int, source: Read | list[bytes]) -> None:
        """With a text, or with the latents of the frames that have been heard already."""
        if isinstance(source, Read) and isinstance(self._vocoder, Reader):
            self._requests[request_id] = _Reading(self._vocoder, source)
        elif isinstance(source, list) and isinstance(self._vocoder, Codec):
            self._requests[request_id] = _Utterance(self._vocoder.latent_size, self._vocoder.stream(), list(source))
        else:
            return self._emit(request_id, failure(ServingError(400, "The model does not speak in this way.")))
        return self._emit(request_id, Admitted(Handoff.NONE, 0, []))

    def feed(self, request_id: int, item: object) -> None:
        if isinstance(utterance := self._requests.get(request_id), _Utterance):
            if isinstance(item, Tokens):
                utterance.frames.append(item)
            else:
                utterance.paused = True

    def cancel(self, request_id: int) -> None:
        self._requests.pop(request_id, None)

    def step(self) -> bool:
        if (request_id := next((key for key, it in self._requests.items() if it.ready), None)) is None:
            return False
        request = self._requests[request_id]
        try:
            event = request.run()
        except Exception as error:  # a pass changes its utterance's state, so it cannot be tried again
            self._emit(request_id, failure(out_of_memory() if is_out_of_memory(error) else error))
            return True
        finally:
            del self._requests[request_id]
        self.stats.steps += 1
        if event is None or (isinstance(event, Tokens) and not event.finish):
            self._requests[request_id] = request
        if event is not None:
            self._emit(request_id, event)
        return True

    def shrink(self) -> bool:
        """A pass is one request already."""
        return False


def _packed(samples: Tensor) -> bytes:
    return samples.float().cpu().numpy().astype("<f4").tobytes()
