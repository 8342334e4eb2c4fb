"""Runs a model once with scripted matrices, and records every module's call."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.kernels.backend import Attention, Matrix
from quartet_server.kernels.batch import Batch, Span
from quartet_server.models.generic import stand_ins
from quartet_server.models.generic.experts import GroupedExperts
from quartet_server.models.generic.paged import IndexLayer, ModelPass, run_model

MAGNITUDES = torch.tensor([1, 1e-3, 1, 1, 300])
"""The size of each row's scripted numbers. The largest is last, so that it drowns no other in a recurrent layer."""
ROWS = len(MAGNITUDES)
STATE_SAMPLE_STEP = 7
"""Of a state that is written, only each so many numbers are kept."""

Key = int | str
"""An argument's position or name."""


class Attended(NamedTuple):
    """One call of attention. Each tensor is [rows, heads, head size]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    attention: Attention
    result: Tensor


@dataclass(eq=False)
class Call:
    """One call of a module. Its tensors are copies, since the model may go on to change them."""

    module: Any
    arguments: dict[Key, Any]
    output: Any = None
    children: list["Call"] = field(default_factory=list)
    attended: list[Attended] = field(default_factory=list)
    states: dict[int, Tensor] = field(default_factory=dict)
    """A sample of each tensor of the state that it wrote, by the tensor's start."""

    @property
    def input_key(self) -> Key | None:
        """Where its first tensor is."""
        return next((key for key, value in self.arguments.items() if isinstance(value, Tensor)), None)

    @property
    def input(self) -> Tensor:
        """Its first tensor, as [rows, all else]."""
        return _by_row(None if self.input_key is None else self.arguments[self.input_key])

    @property
    def result(self) -> Tensor:
        """Its output, or the first of them, as [rows, all else]."""
        return _by_row(self.output[0] if isinstance(self.output, tuple) and self.output else self.output)

    def descendants(self) -> Iterator["Call"]:
        for child in self.children:
            yield child
            yield from child.descendants()


def _by_row(value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.dtype != torch.float32 or value.numel() % ROWS:
        return torch.empty(0, 0)
    return value.reshape(ROWS, -1)


def agree(actual: Tensor, expected: Tensor, tolerance: float = 1e-5) -> bool:
    """Tells whether two tensors of [rows, any] are equal, each row to within a part of its own largest number."""
    if actual.shape != expected.shape or not expected.numel():
        return False
    return bool(((actual - expected).abs().amax(1) <= tolerance * expected.abs().amax(1)).all())


def same(first: Tensor, second: Tensor) -> bool:
    return first.numel() > 0 and torch.equal(first, second)


def scripted_rows(width: int, generator: torch.Generator | None = None) -> Tensor:
    """Returns random rows of the `MAGNITUDES`."""
    return torch.randn(ROWS, width, generator=generator or torch.Generator().manual_seed(0)) * MAGNITUDES[:, None]


def scripted_state(start: int, size: int) -> Tensor:
    """Returns the tensor of a state that the recording begins with."""
    return torch.randn(size, generator=torch.Generator().manual_seed(start))


class Recording(ModelPass):
    """A pass over the last rows of one sequence of this length. It needs nothing of the other ranks."""

    def __init__(self, tp_group: TensorParallelGroup, length: int) -> None:
        super().__init__(Batch([Span((), ROWS, length)], page_size=1), torch.device("cpu"), tp_group)
        self._generator = torch.Generator().manual_seed(0)
        self._open = [Call(None, {})]

    def run(self, model: nn.Module) -> Call:
        with ExitStack() as changes:
            for module in _outer_modules(model):
                changes.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                changes.enter_context(module.register_forward_hook(self._leave))
                if isinstance(module, Matrix):
                    answers = {"forward": partial(self._product, module), "rows": partial(self._look_up, module)}
                    changes.enter_context(_answering(module, answers))
                elif isinstance(module, GroupedExperts):
                    changes.enter_context(_answering(module, {"forward": self._experts}))
            length = self.batch.spans[0].length
            ids = torch.full((ROWS,), stand_ins.SPOILT_TOKEN + 1)
            run_model(model, ids, torch.arange(length - ROWS, length), torch.tensor([ROWS - 1]), self)
        return self._open[0].children[0]

    def attend(self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        result = self._random(ROWS, queries.shape[1] * values.shape[3]).view(ROWS, queries.shape[1], -1)
        queries, keys, values = (heads[0].transpose(0, 1).clone() for heads in (queries, keys, values))
        self._open[-1].attended.append(Attended(queries, keys, values, attention, result.clone()))
        return result

    def next_index_layer(self, width: int) -> IndexLayer:
        return stand_ins.StandInIndexLayer(width)

    def read_state(self, sequence: int, start: int, into: Tensor) -> None:
        into.copy_(scripted_state(start, len(into)) if into.is_floating_point() else torch.zeros(()))

    def write_state(self, sequence: int, start: int, vector: Tensor) -> None:
        self._open[-1].states[start] = vector[::STATE_SAMPLE_STEP].clone()

    def _random(self, *shape: int) -> Tensor:
        if len(shape) > 1 and shape[-2] == ROWS == torch.Size(shape[:-1]).numel():
            return scripted_rows(shape[-1], self._generator).view(shape)
        return torch.randn(shape, generator=self._generator)

    def _product(self, matrix: Any, inputs: Tensor) -> Tensor:
        return self._random(*inputs.shape[:-1], matrix.outputs)

    def _look_up(self, matrix: Any, ids: Tensor) -> Tensor:
        return self._random(len(ids), matrix.weight.shape[1])

    def _experts(self, hidden: Tensor, *_: object, **__: object) -> Tensor:
        return self._random(*hidden.shape)

    def _enter(self, module: nn.Module, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        arguments: dict[Key, Any] = {**dict(enumerate(positional)), **named}  # type: ignore[dict-item]
        call = Call(module, {key: _copy(value) for key, value in arguments.items()})
        self._open[-1].children.append(call)
        self._open.append(call)

    def _leave(self, _: nn.Module, __: object, output: Any) -> None:
        self._open.pop().output = tuple(map(_copy, output)) if type(output) is tuple else _copy(output)


@contextmanager
def _answering(module: nn.Module, methods: dict[str, Any]) -> Iterator[None]:
    """Puts these functions in front of the methods of the module's class."""
    vars(module).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(module)[name]


def _copy(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value


def _outer_modules(model: nn.Module) -> list[nn.Module]:
    """Returns the model's modules, each once, without those inside a scripted one."""
    scripted = [module for module in model.modules() if isinstance(module, Matrix | GroupedExperts)]
    inner = {part for module in scripted for child in module.children() for part in child.modules()}
    return [module for module in model.modules() if module not in inner]
