"""Finding what a CUDA graph cannot hold: any operation for which the host and the device wait for each other.

The search goes by the operations, and not by where their tensors lie. So it finds the same on a CPU as on a GPU.
"""

import contextlib
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# The host reads a value in each of these, or learns from the values how large the result is.
_READING_OPERATIONS = frozenset(
    ("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim")
)
_READING_METHODS = (
    Tensor.tolist,
    Tensor.numpy,
    Tensor.cpu,
    Tensor.item,
    Tensor.__bool__,
    Tensor.__int__,
    Tensor.__float__,
)
_CONSTRUCTORS = (torch.tensor, torch.as_tensor)

_OWN_FILES = (__file__, *torch.__path__)

_exempt = threading.local()


@contextlib.contextmanager
def finding_waits() -> Iterator[list[str]]:
    """Yields a list, which gets each such operation that this thread runs in the block, and its caller."""
    waits: list[str] = []
    with _Functions(waits), _Operations(waits):
        yield waits


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Marks work whose tensors are all the host's own, and whose result is the same in every pass."""
    _exempt.is_on_host = True
    try:
        yield
    finally:
        _exempt.is_on_host = False


def _note(waits: list[str], name: str) -> None:
    if not getattr(_exempt, "is_on_host", False):
        callers = (frame for frame, _ in traceback.walk_stack(None))
        caller = next(frame for frame in callers if not frame.f_code.co_filename.startswith(_OWN_FILES))
        waits.append(f"{name} in {caller.f_code.co_qualname}")


class _Functions(TorchFunctionMode):
    def __init__(self, waits: list[str]) -> None:
        super().__init__()
        self._waits = waits

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        names_device = function is Tensor.new_tensor or (function in _CONSTRUCTORS and keywords.get("device"))
        if function in _READING_METHODS or (names_device and not isinstance(arguments[-1], Tensor)):
            _note(self._waits, function.__name__)
        return function(*arguments, **keywords)


class _Operations(TorchDispatchMode):
    def __init__(self, waits: list[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._waits = waits

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        name = function.overloadpacket.__name__
        if name in _READING_OPERATIONS or _depends_on_values(name, arguments, keywords):
            _note(self._waits, name)
        with self:  # in inference mode, an operation that is made of others comes here whole
            result = function.decompose(*arguments, **keywords)
        return function(*arguments, **keywords) if result is NotImplemented else result


def _depends_on_values(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    if name == "repeat_interleave":
        return len(arguments) == 1 and keywords.get("output_size") is None
    return name == "lift_fresh" and arguments[0].ndim > 0  # values from the host, unless one is a kernel's argument
