"""One generation's progress. All that is kept between steps is kept here, and never in a model or a batch."""

from dataclasses import dataclass, field

from torch import Tensor

from quartet_server.engine.events import Route
from quartet_server.engine.pages import Reservation
from quartet_server.wire.messages import Generation


@dataclass(eq=False)
class Sequence:
    id: int
    generation: Generation
    route: Route
    max_length: int
    """The prompt and the answer together."""
    tokens: list[int] = field(init=False)
    computed: int = 0
    """How many of `tokens` have their KV in the pool."""
    fed: bool = field(init=False)
    """Whether all that it needs from other pods has come."""
    embeddings: list[Tensor] = field(default_factory=list)
    reservation: Reservation = field(default_factory=lambda: Reservation(0))

    def __post_init__(self) -> None:
        self.tokens = list(self.generation.prompt)
        self.fed = self.route is not Route.RECEIVE and not self.generation.media

    @property
    def prompt_length(self) -> int:
        return len(self.generation.prompt)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def most_stored(self) -> int:
        """The last token is never an input, so it needs no slot."""
        return self.prompt_length if self.route is Route.SEND else self.max_length - 1
