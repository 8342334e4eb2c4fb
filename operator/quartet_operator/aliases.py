"""Turns a spec's aliases into the gateway's settings."""

from collections.abc import Callable

from quartet_operator.spec.aliases import TargetSpec
from quartet_operator.spec.resource import Spec
from quartet_operator.spec.rules import SpecError
from quartet_server.contract.settings import AliasTarget

DeploymentFinder = Callable[[str], str]
"""Maps the name of another resource to its gateways' URL. It raises ValueError for one that is out of reach."""


def without_a_cluster(_: str) -> str:
    """The `DeploymentFinder` of `quartet serve`."""
    raise ValueError("another ModelDeployment needs a cluster; list its model in this one")


def alias_settings(spec: Spec, find_deployment: DeploymentFinder) -> dict[str, list[AliasTarget]]:
    """Raises SpecError for a target that cannot be right. The API server would price these checks too high."""
    models = {name for model in spec.models for name in model.uris}
    alias_names = {alias.name for alias in spec.aliases}

    def settings_of(target: TargetSpec, field: str) -> AliasTarget:
        if target.deployment:
            try:
                return AliasTarget(**target.model_dump(), url=find_deployment(target.deployment))
            except ValueError as error:
                raise SpecError([f"{field}.deployment: {error}"]) from None
        if target.model in models:
            return AliasTarget(**target.model_dump())
        if target.model in alias_names:
            raise SpecError([f'{field}.model: "{target.model}" is an alias, which could form a loop; name a model'])
        raise SpecError([f'{field}.model: this resource has no model or adapter "{target.model}"'])

    settings = {}
    for index, alias in enumerate(spec.aliases):
        field = f"spec.aliases[{index}].to"
        targets = [settings_of(target, f"{field}[{number}]") for number, target in enumerate(alias.to)]
        if len({(target.deployment, target.model) for target in targets}) < len(targets):
            raise SpecError([f"{field}: a target is listed twice; add up its weights"])
        settings[alias.name] = targets
    return settings


def key_secrets(spec: Spec) -> set[str]:
    return {target.key_secret for alias in spec.aliases for target in alias.to if target.key_secret}
