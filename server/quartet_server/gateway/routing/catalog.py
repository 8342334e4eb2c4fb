"""The models on offer: their settings, their cards and whether they can be answered."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from quartet_server.contract.report import ANSWERABLE
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import GatewayModel
from quartet_server.gateway.routing import policy
from quartet_server.gateway.routing.discovery import PodDirectory, load_failure
from quartet_server.gateway.routing.policy import Availability, WorkerPod
from quartet_server.gateway.routing.stages import model_stages
from quartet_server.gateway.text.defaults import fault_in, sampling_note
from quartet_server.gateway.text.served_model import AdapterVersion, ServedModel
from quartet_server.runtime import heap
from quartet_server.wire.client import WorkerClient
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Card, CardRequest

CARD_TIMEOUT_SECONDS = 30

# One version of a model, or the reason why the gateway cannot use its card.
_Version = ServedModel | ValueError


class _CardKey(NamedTuple):
    """What tells two cards of a model apart. A new template or a larger KV cache leaves the fingerprint as it is."""

    fingerprint: str
    digest: str | None
    """None from a pod of a release that reports no digest."""


_log = logging.getLogger(__name__)


class Catalog:
    """The configured models, each with the versions that pods have loaded. A rollout has two versions at once."""

    def __init__(self, models: Sequence[GatewayModel], directory: PodDirectory, client: WorkerClient) -> None:
        self._directory = directory
        self._client = client
        self._settings: dict[str, GatewayModel] = {}
        self._parents: dict[str, str] = {}
        """The model of each adapter."""
        self._versions: dict[str, dict[_CardKey, _Version]] = {}
        """Each model's versions, the oldest first."""
        self._fetching: set[tuple[str, _CardKey]] = set()
        """The cards that are on their way, with their models' names."""
        self.created = int(time.time())
        self.has_been_ready = False
        """This stays true: a gateway that left its Service could neither hold a request nor say what is wrong."""
        self.configure(models)

    def configure(self, models: Sequence[GatewayModel]) -> None:
        """Replaces the list of models. A model whose chat template has changed has its versions built again.

        So has one whose defaults have begun or ceased to be wrong, since that is what its versions then say.
        """
        versions = {}
        for model in models:
            before = self._settings.get(model.name)
            unchanged = before is not None and _built_from(before) == _built_from(model)
            versions[model.name] = self._versions[model.name] if unchanged else {}
        self._versions = versions
        self._settings = {model.name: model for model in models}
        self._parents = {adapter: model.name for model in models for adapter in model.adapters}
        self._directory.announce()

    @property
    def names(self) -> Collection[str]:
        """The models' names, without their adapters'."""
        return self._settings.keys()

    def parent_of(self, name: str) -> str | None:
        """Returns the model that an adapter belongs to, or None for any other name."""
        return self._parents.get(name)

    @property
    def adapter_names(self) -> Collection[str]:
        return self._parents.keys()

    def settings(self, name: str) -> GatewayModel:
        """Returns a model's settings, or raises a 404. An adapter has its model's settings, under its own name."""
        model = self._settings.get(self._parents.get(name, name))
        if model is None:
            raise ServingError(404, f'There is no model "{name}" any more.', code="model_not_found", param="model")
        return model if model.name == name else model.model_copy(update={"name": name})

    async def model(self, name: str, stages: Collection[Role]) -> ServedModel:
        """Waits until the model can be answered. Of two versions, one that has pods for `stages` is preferred."""

        def find() -> _Version | None:
            self.settings(name)  # the model may be removed while the request is held
            return self._with_adapter(name, self._preferred(self._parents.get(name, name), stages))

        version = await self._directory.hold(self._parents.get(name, name), stages, find)
        if isinstance(version, ValueError):
            raise load_failure(name, str(version))
        return version

    def served(self) -> list[ServedModel]:
        """Returns the models that a pod serves now and whose cards are known."""
        versions = (self._preferred(name, list(Role)) for name in self.names)
        return [version for version in versions if isinstance(version, ServedModel)]

    def last_known(self, name: str) -> ServedModel | None:
        """Returns the version that is served now or, if no pod has the model, the one that was seen last."""
        name = self._parents.get(name, name)
        version = self._preferred(name, list(Role)) or self._newest(name)
        return version if isinstance(version, ServedModel) else None

    def availability(self, name: str) -> Availability:
        """Says whether the model can answer every kind of request that it takes, and if not, why."""
        if name in self._parents:
            return self._adapter_availability(name)
        version = self._preferred(name, list(Role))
        if isinstance(version, ValueError):
            return Availability("failed", str(version))
        pods = self._directory.pods
        sleepers = self._directory.sleepers
        home = policy.home(pods, name)
        known = version or self._newest(name)
        stages = model_stages(known.card) if isinstance(known, ServedModel) else [home]
        in_pods = policy.availability(pods, name, stages)
        if version is None and in_pods.state in ANSWERABLE:  # its card is on its way
            return Availability("asleep" if home in sleepers else "loading")
        if in_pods.state in ("unavailable", "loading") and policy.is_asleep(pods, name, stages, sleepers):
            return Availability("asleep")
        return in_pods

    def notes(self, name: str) -> list[str]:
        """Returns what the model's operator should know, although the model works."""
        model = self.last_known(name)
        note = model and sampling_note(self.settings(name).defaults, model.card)
        return [note] if note else []

    async def watch(self) -> None:
        """Fetches each card as soon as a pod has it, so that no request pays for building a tokenizer."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                for name in self.names:
                    self._fetch_new_cards(name, tasks)
                if not self.has_been_ready:
                    states = (self.availability(name).state for name in self.names)
                    self.has_been_ready = any(state in (*ANSWERABLE, "asleep") for state in states)
                await self._directory.changed()

    def _with_adapter(self, name: str, version: _Version | None) -> _Version | None:
        """Adds to a model's version the adapter of this name, if it is one. Returns None until a pod has checked it."""
        if name not in self._parents or not isinstance(version, ServedModel):
            return version
        offer = policy.adapter_offer(self._directory.pods, version.name, version.card.fingerprint, name)
        if offer.state == "failed":
            return ValueError(offer.error)
        return replace(version, adapter=AdapterVersion(name, offer.fingerprint)) if offer.fingerprint else None

    def _adapter_availability(self, name: str) -> Availability:
        of_model = self.availability(self._parents[name])
        if of_model.state not in ANSWERABLE:
            return of_model
        version = self._with_adapter(name, self._preferred(self._parents[name], list(Role)))
        if isinstance(version, ValueError):
            return Availability("failed", str(version))
        return of_model if version else Availability("loading")

    def _newest(self, name: str) -> _Version | None:
        return next(reversed(self._versions[name].values()), None)

    def _preferred(self, name: str, stages: Collection[Role]) -> _Version | None:
        """Picks among the versions that pods have: with `stages` and prefill, else with `stages`, else any."""
        pods = self._directory.pods
        candidates = [
            policy.complete_version(pods, name, [Role.PREFILL, *stages]),
            policy.complete_version(pods, name, stages),
            *policy.fingerprints(pods, name),
        ]
        versions = (self._version_of(name, fingerprint) for fingerprint in candidates if fingerprint)
        return next(filter(None, versions), None)

    def _version_of(self, name: str, fingerprint: str) -> _Version | None:
        """Picks among the cards of one fingerprint, whose pods all share its requests.

        The shortest context goes first, since every pod can hold it, and then the newest card.
        """
        known = {key: version for key, version in self._versions[name].items() if key.fingerprint == fingerprint}
        if len(known) > 1:
            offered = self._offered_cards(name)
            known = {key: version for key, version in known.items() if key in offered} or known
        return min(reversed(known.values()), key=_context_of, default=None)

    def _offered_cards(self, name: str) -> dict[_CardKey, list[WorkerPod]]:
        """Returns the model's cards that can be had now, each with the pods that give it."""
        pods = self._directory.pods
        home = policy.home(pods, name)
        offered: dict[_CardKey, list[WorkerPod]] = {}
        for fingerprint in policy.fingerprints(pods, name):
            for pod in policy.eligible(pods, home, name, fingerprint):
                offer = pod.offer(home, name)
                offered.setdefault(_CardKey(fingerprint, offer.card_digest if offer else None), []).append(pod)
        return offered

    def _fetch_new_cards(self, name: str, tasks: asyncio.TaskGroup) -> None:
        for key, pods in self._offered_cards(name).items():
            if key not in self._versions[name] and (name, key) not in self._fetching:
                self._fetching.add((name, key))
                tasks.create_task(self._fetch_card(random.choice(pods), name, key))

    async def _fetch_card(self, pod: WorkerPod, name: str, key: _CardKey) -> None:
        """Adds the version that the pod has, and drops those that no pod has any more."""
        try:
            async with (
                asyncio.timeout(CARD_TIMEOUT_SECONDS),
                self._client.call(pod.address, CardRequest(name)) as replies,
            ):
                card = await replies.next(Card)
            settings = self._settings[name]
            version = await asyncio.to_thread(_build_version, settings, card)
            if self._settings.get(name) != settings:  # they changed meanwhile
                return
            in_use = self._offered_cards(name)
            kept = {other: known for other, known in self._versions[name].items() if other in in_use}
            self._versions[name] = {**kept, key._replace(fingerprint=card.fingerprint): version}
            if card.fingerprint == key.fingerprint:  # or else the report is stale, and asking again at once would spin
                self._directory.announce()
        except Exception as error:  # the next report brings another try, and the other models must go on serving
            _log.warning('The card of model "%s" could not be read from %s: %r', name, pod.address, error)
        finally:
            self._fetching.discard((name, key))


def _context_of(version: _Version) -> float:
    return version.card.context if isinstance(version, ServedModel) else math.inf


def _built_from(settings: GatewayModel) -> tuple[str | None, str | None]:
    return settings.chat_template, fault_in(settings.defaults)


def _build_version(settings: GatewayModel, card: Card) -> _Version:
    fault = fault_in(settings.defaults)
    if fault:
        return ValueError(fault)
    try:
        return ServedModel.of(settings.name, card, settings.chat_template)
    except ValueError as error:
        return ValueError(str(error))  # without the traceback, which holds the card
    finally:
        heap.trim()  # reading a tokenizer frees twice the memory that it keeps
