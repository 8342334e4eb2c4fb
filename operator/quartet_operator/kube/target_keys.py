"""Reads the API keys with which a resource's aliases call other resources.

The operator copies them into the resource's own Secret, which the gateways always mount. Mounting each `keySecret`
would restart the gateways when a canary begins.
"""

import base64
from collections.abc import Iterable
from dataclasses import dataclass, field

from quartet_operator.kube.api import KubeApi
from quartet_operator.kube.names import KubeObject, Owner
from quartet_server.contract.api_keys import keys_in


@dataclass
class TargetKeys:
    """Each Secret, by its name, has either a key or a fault."""

    keys: dict[str, str] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)


async def read_target_keys(api: KubeApi, owner: Owner, secrets: Iterable[str]) -> TargetKeys:
    found = TargetKeys()
    for name in sorted(secrets):
        try:
            found.keys[name] = key_in(await api.get("Secret", owner.namespace, name), owner.name)
        except ValueError as error:
            found.faults[name] = f'The Secret "{name}" {error}.'
    return found


def key_in(secret: KubeObject | None, caller: str) -> str:
    """The first key of the Secret's only entry, or of this caller's. Raises a ValueError that quotes none of it."""
    if secret is None:
        raise ValueError("does not exist")
    entries = secret.get("data", {})
    if caller not in entries and len(entries) != 1:
        raise ValueError(f'must have one entry, or else one that is named "{caller}"')
    keys = keys_in(base64.b64decode(entries[caller] if caller in entries else next(iter(entries.values()))))
    if not keys or not keys[0].isprintable():
        raise ValueError("holds no key")
    return keys[0]
