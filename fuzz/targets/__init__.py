"""One module for each thing that is fuzzed. Each has a `TARGET`, and none imports the fuzzer, so tests can run them."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fuzz.documents import Codec

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


@dataclass(frozen=True)
class Target:
    check: Callable[[bytes], object]
    """Runs one input. It raises unless the input is either handled rightly or refused in the proper way."""
    seeds: Callable[[], Iterable[bytes]]
    """Valid inputs to start from."""
    codec: Codec | None = None
    """The format of the inputs, if they are documents whose values can be changed one by one."""


def load(name: str) -> Target:
    target: Target = importlib.import_module(f"{__name__}.{name}").TARGET
    return target
