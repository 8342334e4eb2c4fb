"""What is asked of a server, and the one figure that each workload is known by."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["chat", "transcribe", "speak", "embed", "visual", "audio"]


class Headline(NamedTuple):
    measure: str
    """A field of `Measures`."""
    unit: str
    more_is_better: bool = True


@dataclass(frozen=True)
class Workload:
    kind: Kind
    headline: Headline
    concurrency: int = 1
    requests: int | None = None
    """Default: one for each of `concurrency`."""
    rate: float | None = None
    """Requests a second, arriving as a Poisson process however many are open."""
    prompt_tokens: int = 130
    output_tokens: int = 128
    images: int = 0
    """In each request, or in each interruption if it has those."""
    interruptions: int = 0
    """Image requests that arrive once every stream has begun."""

    @property
    def count(self) -> int:
        return self.requests or self.concurrency


_FILES = Headline("requests_per_second", "files/s")

WORKLOADS = {
    "single": Workload("chat", Headline("stream_tokens_per_second", "tok/s")),
    "batch": Workload("chat", Headline("output_tokens_per_second", "tok/s"), concurrency=16),
    "prompt": Workload("chat", Headline("prompt_tokens_per_second", "tok/s"), prompt_tokens=2000, output_tokens=1),
    "image": Workload(
        "chat", Headline("first_p50", "s to first token", False), prompt_tokens=0, output_tokens=1, images=1
    ),
    "mixed": Workload(
        "chat", Headline("gap_max", "s longest gap", False), 4, output_tokens=384, images=1, interruptions=4
    ),
    "transcribe": Workload("transcribe", Headline("latency_p50", "s", False), requests=3),
    "speech": Workload("speak", Headline("real_time_factor", "of real time", False), requests=4),
    "embeddings": Workload("embed", Headline("prompt_tokens_per_second", "tok/s"), 4, 16),
    "visual": Workload("visual", _FILES, 4, 8, images=1),
    "audio": Workload("audio", _FILES, 4, 8),
}
