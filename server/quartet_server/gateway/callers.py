"""The callers of a gateway, each of whom is an entry of the key Secret, and what each may do."""

import hashlib
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from quartet_server.contract.settings import CallerSettings
from quartet_server.gateway.quotas import Quota
from quartet_server.wire.claim import Caller


@dataclass(frozen=True)
class CallerPolicy:
    """One caller's settings, with the count of what it has used."""

    settings: CallerSettings = field(default_factory=lambda: CallerSettings(name=""))
    quota: Quota = field(default_factory=Quota)
    has_own_caches: bool = False
    forwarded_salt: str | None = None
    """This is set if the caller is another resource's gateway, and keeps apart the caches of that gateway's callers."""

    @property
    def is_gateway(self) -> bool:
        return self.forwarded_salt is not None

    @property
    def caller(self) -> Caller:
        return Caller(self.settings.name, self.settings.priority)

    def may_use(self, model: str) -> bool:
        return self.settings.models is None or model in self.settings.models

    def salted(self, cache_salt: str) -> str:
        """Returns the salt for this caller's entries in the caches. No client's own `cache_salt` can give another's."""
        if not self.has_own_caches and not self.forwarded_salt:
            return cache_salt
        owner = (self.settings.name, self.forwarded_salt) if self.forwarded_salt else (self.settings.name,)
        return "caller " + hashlib.sha256(ascii((*owner, cache_salt)).encode()).hexdigest()


class Callers:
    """A caller that the settings do not list has no limits."""

    def __init__(self, settings: Iterable[CallerSettings] = (), isolate_caches: bool = False) -> None:
        self._isolate_caches = isolate_caches
        self._listed: dict[str, CallerPolicy] = {}
        self.configure(settings)

    @property
    def listed(self) -> set[str]:
        return set(self._listed)

    def configure(self, settings: Iterable[CallerSettings]) -> None:
        self._listed = {
            entry.name: CallerPolicy(entry, self.policy(entry.name).quota, self._isolate_caches) for entry in settings
        }
        for policy in self._listed.values():
            policy.quota.configure(policy.settings, time.monotonic())

    def policy(self, name: str) -> CallerPolicy:
        return self._listed.get(name) or CallerPolicy(CallerSettings(name=name), has_own_caches=self._isolate_caches)
