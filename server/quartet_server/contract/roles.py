"""The four stages of a request, and which pod runs each."""

from collections.abc import Collection
from enum import StrEnum


class Role(StrEnum):
    """A kind of worker pod, and the stage that it is named for."""

    VISUAL = "visual"
    AUDIO = "audio"
    PREFILL = "prefill"
    DECODE = "decode"


_DOWNSTREAM = {
    Role.VISUAL: (Role.PREFILL, Role.DECODE),
    Role.AUDIO: (Role.PREFILL, Role.DECODE),
    Role.PREFILL: (Role.DECODE,),
    Role.DECODE: (),
}


def placement(listed: Collection[Role]) -> dict[Role, Role]:
    """The role that runs each stage: its own, else the next listed one along the chain, else the last.

    With none listed, one decode pod runs everything.
    """
    last = next((role for role in reversed(Role) if role in listed), Role.DECODE)
    runs_in = {}
    for stage in Role:
        candidates = [role for role in (stage, *_DOWNSTREAM[stage]) if role in listed]
        runs_in[stage] = candidates[0] if candidates else last
    return runs_in
