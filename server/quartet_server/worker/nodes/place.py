"""A pod's place in its group."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from quartet_server.contract.settings import POD_ADDRESSES_VARIABLE, POD_INDEX_VARIABLE, POD_VERSION_VARIABLE
from quartet_server.runtime.process import RefusedError


@dataclass(frozen=True)
class GroupPlace:
    """The default is that of a pod that has all of its ranks itself."""

    pod_index: int = 0
    version: str = ""
    addresses: tuple[str, ...] = ("",)
    """The `host:port` of each pod of the group, the leader first."""

    @classmethod
    def read(cls, nodes: int, environment: Mapping[str, str] = os.environ) -> Self:
        if nodes == 1:
            return cls()
        try:
            index = int(environment[POD_INDEX_VARIABLE])
            listed = environment[POD_ADDRESSES_VARIABLE].split()
            members = range(index - index % nodes, index - index % nodes + nodes)
            addresses = tuple(listed[0].format(member) if len(listed) == 1 else listed[member] for member in members)
        except (LookupError, ValueError):
            raise RefusedError(f"With nodes, a pod needs {POD_INDEX_VARIABLE} and {POD_ADDRESSES_VARIABLE}.") from None
        return cls(index, environment.get(POD_VERSION_VARIABLE, ""), addresses)

    @property
    def node(self) -> int:
        """The pod's number within its group. The leader's is 0."""
        return self.pod_index % len(self.addresses)
