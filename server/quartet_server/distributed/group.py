"""The ranks that share one copy of each model.

Rank 0 leads: it alone schedules, and each call that it makes on a `GroupMember` is made on the other ranks too, in the
same order. Those calls travel over sockets, on which an idle rank sleeps. `torch.distributed` moves only what the ranks
compute.
"""

import functools
import typing
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import msgspec
import safetensors.torch
import torch
from torch import Tensor, distributed

from quartet_server.wire.channel import Channel
from quartet_server.wire.frames import frame

T = TypeVar("T")
M = TypeVar("M", bound="GroupMember")
P = ParamSpec("P")

_encoder = msgspec.msgpack.Encoder(enc_hook=lambda tensor: safetensors.torch.save({"": tensor.contiguous()}))


class OutOfStepError(BaseException):
    """A call failed on one rank, so the others may wait for ever. No handler may go on after it: the group restarts."""


class TensorParallelGroup:
    def __init__(self, rank: int = 0, size: int = 1, peers: Sequence[Channel] = ()) -> None:
        """The leader's `peers` are all other ranks, in order. A follower's is the leader."""
        self.rank = rank
        self.size = size
        self.members: weakref.WeakValueDictionary[str, GroupMember] = weakref.WeakValueDictionary()
        self._peers = peers

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def cut(self, count: int) -> slice:
        """This rank's part of `count` things."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def kv_cut(self, heads: int, head_size: int = 1, rank: int | None = None) -> slice:
        """A rank's KV heads. With fewer heads than ranks, neighbours hold the same one."""
        first = heads * (self.rank if rank is None else rank) // self.size
        return slice(first * head_size, (first + max(1, heads // self.size)) * head_size)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1 and tensor.numel():
            distributed.all_reduce(tensor)
        return tensor

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's, on the leader. A follower gets its own in each place."""
        if self.size == 1 or not tensor.numel():
            return [tensor] * self.size
        parts = [torch.empty_like(tensor) for _ in range(self.size)] if self.leads else None
        distributed.gather(tensor, parts)
        return parts or [tensor] * self.size

    def scatter(self, parts: list[Tensor] | None, into: Tensor) -> Tensor:
        """The leader has one part for each rank."""
        distributed.scatter(into, parts and [part.to(into).contiguous() for part in parts])
        return into

    def share(self, value: T) -> list[T]:
        """Every rank's plain value, on every rank."""
        values: list[T]
        if self.leads:
            values = [value, *(msgspec.msgpack.decode(peer.receive()) for peer in self._peers)]
            self.tell(values)
        else:
            self.tell(value)
            values = msgspec.msgpack.decode(self._peers[0].receive())
        return values

    def tell(self, message: object) -> None:
        framed = frame(message, _encoder) if self._peers else b""
        for peer in self._peers:
            peer.send(framed)

    def follow(self) -> NoReturn:
        calls = msgspec.msgpack.Decoder(tuple[str, str, msgspec.Raw])
        while True:
            name, method, arguments = calls.decode(self._peers[0].receive())
            member = self.members[name]
            function = getattr(type(member), method).__wrapped__
            with torch.profiler.record_function(f"{name}.{method}"):
                function(member, *_arguments(function).decode(arguments))
            del member


class GroupMember:
    """Has a twin of the same name on each rank of its team."""

    def __init__(self, tp_group: TensorParallelGroup, name: str) -> None:
        self.tp_group = tp_group
        self.name = name
        tp_group.members[name] = self


def broadcast_to_followers(method: Callable[Concatenate[M, P], T]) -> Callable[Concatenate[M, P], T]:
    """The followers get the positional arguments, with their tensors on the CPU. Keywords stay with the leader."""

    @functools.wraps(method)
    def call(self: M, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            self.tp_group.tell((self.name, method.__name__, arguments))
            with torch.profiler.record_function(f"{self.name}.{method.__name__}"):
                return method(self, *arguments, **keywords)
        except Exception as error:
            if self.tp_group.size > 1:
                raise OutOfStepError from error
            raise

    return call


@functools.cache
def _arguments(function: Any) -> msgspec.msgpack.Decoder[Any]:
    hints, code = typing.get_type_hints(function), function.__code__
    types = tuple(hints[name] for name in code.co_varnames[1 : code.co_argcount])
    return msgspec.msgpack.Decoder(
        tuple.__class_getitem__(types), dec_hook=lambda _, data: safetensors.torch.load(data)[""]
    )
