"""What a model's `quantization` asks of a backend. `int8` and `int4` each have a kind of it."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import ClassVar


@dataclass(frozen=True)
class Rounding:
    """Asks a backend to quantise a model's matrices as it loads them."""

    unquantized: tuple[str, ...] = ()
    """The patterns of the layers to leave unquantised."""

    bytes_per_weight: ClassVar[float]

    def of_matrix(self, names: Collection[str]) -> "Rounding | None":
        """Returns how to quantise the matrix made of these layers. If one of them is unquantised, all of them are."""
        return None if any(matches(pattern, name) for name in names for pattern in self.unquantized) else self


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern, which may have wildcards, matches any run of the name's dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
