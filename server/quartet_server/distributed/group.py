"""The tensor-parallel group: the ranks that share one copy of each model.

Rank 0 is the leader, and it alone schedules. When it calls a `@broadcast_to_followers` method of a `GroupMember`, the
other ranks make the same call, in the same order. Those calls travel over sockets, on which an idle rank sleeps.
`torch.distributed` moves only the tensors that the ranks compute.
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
MemberT = TypeVar("MemberT", bound="GroupMember")
P = ParamSpec("P")

_encoder = msgspec.msgpack.Encoder(enc_hook=lambda tensor: safetensors.torch.save({"": tensor.cpu().contiguous()}))


class OutOfStepError(BaseException):
    """A call failed on one rank, so the others may wait for it for ever.

    This is not an `Exception`, so that no handler carries on after it: the rank exits, and the group is restarted.
    """


def kv_heads_per_rank(heads: int, ranks: int) -> int:
    """Returns how many KV heads each rank holds. With fewer heads than ranks, neighbours hold copies of one head."""
    return max(1, heads // ranks)


class TensorParallelGroup:
    """One rank's view of its group. The default is a group of one, in which nothing is sent."""

    def __init__(self, rank: int = 0, size: int = 1, peers: Sequence[Channel] = ()) -> None:
        """The leader's `peers` are all the other ranks, in order. A follower's only peer is the leader."""
        self.rank = rank
        self.size = size
        self.members: weakref.WeakValueDictionary[str, GroupMember] = weakref.WeakValueDictionary()
        self._peers = peers

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def cut(self, count: int) -> slice:
        """Returns this rank's share of `count` rows or columns."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def kv_cut(self, heads: int, head_size: int = 1, rank: int | None = None) -> slice:
        """Returns the KV heads of `rank` (by default this one), along an axis with `head_size` values for each head."""
        if rank is None:
            rank = self.rank
        first_head = heads * rank // self.size
        end_head = first_head + kv_heads_per_rank(heads, self.size)
        return slice(first_head * head_size, end_head * head_size)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums the tensor over all ranks, in place (an all-reduce)."""
        if self.size > 1 and tensor.numel():
            distributed.all_reduce(tensor)
        return tensor

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Returns every rank's tensor on the leader. A follower gets its own tensor in each position."""
        if self.size == 1 or not tensor.numel():
            return [tensor] * self.size
        shards = [torch.empty_like(tensor) for _ in range(self.size)] if self.leads else None
        distributed.gather(tensor, shards)
        return shards or [tensor] * self.size

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Gives every rank the leader's tensor, in place and without the host's seeing it."""
        if self.size > 1:
            distributed.broadcast(tensor, 0)
        return tensor

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's plain (msgpack) value, on every rank. No rank returns until all have called it."""
        values: list[T]
        if self.leads:
            values = [value, *(msgspec.msgpack.decode(peer.receive()) for peer in self._peers)]
            self.send_to_peers(values)
        else:
            self.send_to_peers(value)
            values = msgspec.msgpack.decode(self._peers[0].receive())
        return values

    def send_to_peers(self, message: object) -> None:
        if not self._peers:
            return
        framed = frame(message, _encoder)
        for peer in self._peers:
            peer.send(framed)

    def follow(self) -> NoReturn:
        """Makes each call that the leader broadcasts. This is all that a follower does."""
        call_decoder = msgspec.msgpack.Decoder(tuple[str, str, msgspec.Raw])
        while True:
            member_name, method_name, arguments = call_decoder.decode(self._peers[0].receive())
            member = self.members[member_name]
            method = getattr(type(member), method_name).__wrapped__
            with torch.profiler.record_function(f"{member_name}.{method_name}"):
                method(member, *_argument_decoder(method).decode(arguments))
            del member  # the next call may be the one that frees it


class GroupMember:
    """An object that exists under the same name on each rank of a group, so that calls on it can be broadcast."""

    def __init__(self, tp_group: TensorParallelGroup, name: str) -> None:
        self.tp_group = tp_group
        self.name = name
        tp_group.members[name] = self


def broadcast_to_followers(method: Callable[Concatenate[MemberT, P], T]) -> Callable[Concatenate[MemberT, P], T]:
    """Makes a call on the leader happen on every rank.

    The followers get the positional arguments, with their tensors on the CPU. Keyword arguments stay with the leader.
    """

    @functools.wraps(method)
    def call(self: MemberT, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            self.tp_group.send_to_peers((self.name, method.__name__, arguments))
            with torch.profiler.record_function(f"{self.name}.{method.__name__}"):
                return method(self, *arguments, **keywords)
        except Exception as error:
            if self.tp_group.size > 1:
                raise OutOfStepError from error
            raise

    return call


@functools.cache
def _argument_decoder(method: Any) -> msgspec.msgpack.Decoder[Any]:
    """Builds a decoder for a method's positional arguments, less `self`, from their annotations."""
    hints = typing.get_type_hints(method)
    names = method.__code__.co_varnames[1 : method.__code__.co_argcount]
    signature = tuple.__class_getitem__(tuple(hints[name] for name in names))
    return msgspec.msgpack.Decoder(signature, dec_hook=lambda _, data: safetensors.torch.load(data)[""])
