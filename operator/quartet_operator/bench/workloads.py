"""The workloads: what each one asks of a server, and the one figure that it is judged by."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

RequestKind = Literal["chat", "transcribe", "speak", "embed", "visual", "audio"]
"""`visual` and `audio` call Quartet's `/v1/encode`, which runs an encoder alone."""


class Headline(NamedTuple):
    """The figure that a workload is judged by."""

    measure: str
    """The name of a field of `Measures`."""
    unit: str
    more_is_better: bool = True


@dataclass(frozen=True)
class Workload:
    """The kind, the size and the pace of the requests in one round."""

    kind: RequestKind
    headline: Headline
    concurrency: int = 1
    requests: int | None = None
    """The number of requests. The default is `concurrency`, so that all are sent at once."""
    rate: float | None = None
    """If this is set, so many requests a second arrive as a Poisson process, however many are open."""
    prompt_tokens: int = 130
    output_tokens: int = 128
    images: int = 0
    """The images in each request or, if the workload has interruptions, in each of those."""
    interruptions: int = 0
    """The number of image requests that arrive once every stream has begun."""

    @property
    def count(self) -> int:
        """The number of requests in a round, without the interruptions."""
        return self.requests or self.concurrency


_FILES_PER_SECOND = Headline("requests_per_second", "files/s")
_PROMPT_THROUGHPUT = Headline("prompt_tokens_per_second", "tok/s")

WORKLOADS = {
    "single": Workload("chat", Headline("stream_tokens_per_second", "tok/s")),
    "batch": Workload("chat", Headline("output_tokens_per_second", "tok/s"), concurrency=16),
    "prompt": Workload("chat", _PROMPT_THROUGHPUT, prompt_tokens=2000, output_tokens=1),
    "image": Workload(
        "chat",
        Headline("first_p50", "s to first token", more_is_better=False),
        prompt_tokens=0,
        output_tokens=1,
        images=1,
    ),
    "mixed": Workload(
        "chat",
        Headline("gap_max", "s longest gap", more_is_better=False),
        concurrency=4,
        output_tokens=384,
        images=1,
        interruptions=4,
    ),
    "transcribe": Workload("transcribe", Headline("latency_p50", "s", more_is_better=False), requests=3),
    "speech": Workload("speak", Headline("real_time_factor", "of real time", more_is_better=False), requests=4),
    "embeddings": Workload("embed", _PROMPT_THROUGHPUT, concurrency=4, requests=16),
    "visual": Workload("visual", _FILES_PER_SECOND, concurrency=4, requests=8, images=1),
    "audio": Workload("audio", _FILES_PER_SECOND, concurrency=4, requests=8),
}
