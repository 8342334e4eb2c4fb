"""The names that requests give as their model: those of models, of adapters and of aliases."""

import logging
from collections.abc import Iterable, Mapping

from quartet_server.contract.report import ANSWERABLE
from quartet_server.contract.settings import AliasTarget, CallerSettings
from quartet_server.gateway.callers import CallerPolicy
from quartet_server.gateway.routing.catalog import Catalog
from quartet_server.gateway.routing.peers import LOOP_STATUS, Peers
from quartet_server.gateway.routing.policy import Availability
from quartet_server.gateway.routing.splitting import ranked
from quartet_server.wire.errors import ServingError

_log = logging.getLogger(__name__)


class ModelNames:
    """An alias hides a model of the same name from clients. Another gateway sees no aliases, so none can loop."""

    def __init__(self, catalog: Catalog, peers: Peers, aliases: Mapping[str, list[AliasTarget]]) -> None:
        self.catalog = catalog
        self.peers = peers
        self.configure(aliases)

    def configure(self, aliases: Mapping[str, list[AliasTarget]]) -> None:
        self.aliases = aliases
        self.peers.follow(target for targets in aliases.values() for target in targets)

    def warn_of_unknown(self, callers: Iterable[CallerSettings]) -> None:
        """Such a name is no error, since a caller may be given a model before the resource has it."""
        known = set(self.visible_to(CallerPolicy()))
        for caller in callers:
            for name in sorted(set(caller.models or ()) - known):
                _log.warning('gateway.callers lets "%s" use "%s", but no model has that name.', caller.name, name)

    def visible_to(self, policy: CallerPolicy) -> list[str]:
        names = (*self.catalog.names, *self.catalog.adapter_names, *(() if policy.is_gateway else self.aliases))
        return list(filter(policy.may_use, dict.fromkeys(names)))

    def is_alias(self, name: str, policy: CallerPolicy) -> bool:
        return name in self.aliases and policy.may_use(name) and not policy.is_gateway

    def check(self, name: str, policy: CallerPolicy) -> None:
        """Raises a 404 unless the name is a model's or an adapter's. One that the caller may not use does not exist."""
        if policy.may_use(name):
            if name in self.catalog.names or name in self.catalog.adapter_names:
                return
            if name in self.aliases:
                raise ServingError(LOOP_STATUS, f'"{name}" is an alias, and cannot be the target of another.')
        message = f'There is no model "{name[:200]}". The models are: {", ".join(self.visible_to(policy))}.'
        raise ServingError(404, message, code="model_not_found", param="model")

    def targets(self, alias: str, conversation: bytes) -> list[AliasTarget]:
        """Returns the alias's targets in the order to try them. Those that cannot answer now come last."""
        return sorted(ranked(self.aliases[alias], conversation), key=lambda target: not self._can_answer(target))

    def main_target(self, alias: str) -> AliasTarget:
        """Returns the target that gets most of the alias's requests now."""
        weighted = (target for target in self.aliases[alias] if target.weight)
        return max(weighted, key=lambda target: (self._can_answer(target), target.weight))

    def availability(self, target: AliasTarget) -> Availability:
        return self.peers.model(target).availability if target.deployment else self.catalog.availability(target.model)

    def _can_answer(self, target: AliasTarget) -> bool:
        return self.availability(target).state in (*ANSWERABLE, "asleep")
