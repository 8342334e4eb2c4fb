"""Deals an alias's requests out to its targets by their weights, and keeps each conversation with one of them.

Nothing is remembered, so all gateways agree, and so does one that has just started. The method is weighted rendezvous
hashing: when a weight rises, conversations move to that target and no others move.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator

from quartet_server.contract.settings import AliasTarget

_INSTRUCTION_ROLES = ("system", "developer")
_FIELDS_THAT_CLIENTS_CHANGE = ("type", "cache_control", "detail")


def ranked(targets: Iterable[AliasTarget], conversation: bytes) -> list[AliasTarget]:
    """Returns the targets in the order in which this conversation prefers them. A weight of zero leaves one out."""

    def score(target: AliasTarget) -> float:
        digest = hashlib.sha256(conversation + target.name.encode()).digest()
        draw = (int.from_bytes(digest[:6]) + 0.5) / 2**48
        return target.weight / -math.log(draw)

    return sorted((target for target in targets if target.weight), key=score, reverse=True)


def conversation_key(history: object) -> bytes | None:
    """Returns what all the turns of a conversation have in common, which is what its user said before the first answer.

    `history` is a list of messages as plain values, which have not been validated, or else one user's text.
    Instructions are passed over, since many conversations share them, and some clients put the time in them. So is a
    greeting that comes before the user's first words.
    """
    messages = history if isinstance(history, list) else [{"role": "user", "content": history}]
    opening: list[str] = []
    for message in messages:
        role = message.get("role") if isinstance(message, dict) else None
        if role == "user":
            opening += _texts_in(message.get("content"))
        elif opening and role not in _INSTRUCTION_ROLES:
            break
    digest = hashlib.sha256()
    for text in opening:
        digest.update(text.encode())
    return digest.digest() if opening else None


def _texts_in(content: object) -> Iterator[str]:
    if isinstance(content, str):
        yield content
    elif isinstance(content, list):
        for part in content:
            yield from _texts_in(part)
    elif isinstance(content, dict):
        for name in sorted(content.keys() - _FIELDS_THAT_CLIENTS_CHANGE):
            yield from _texts_in(content[name])
