"""The models on offer: their settings, their cards and whether they can be answered."""

import asyncio
import logging
import random
import time
from collections.abc import Collection, Sequence

from quartet_server.contract.report import ANSWERABLE
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import GatewayModel
from quartet_server.gateway.routing import policy
from quartet_server.gateway.routing.discovery import Fleet, load_failure
from quartet_server.gateway.routing.policy import Availability, WorkerPod
from quartet_server.gateway.text.prompts import ServedModel
from quartet_server.runtime import heap
from quartet_server.wire.client import WorkerClient
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Card, CardRequest

CARD_SECONDS = 30

_log = logging.getLogger(__name__)


class Catalog:
    def __init__(self, models: Sequence[GatewayModel], fleet: Fleet, client: WorkerClient) -> None:
        self._settings: dict[str, GatewayModel] = {}
        self._fleet = fleet
        self._client = client
        self._versions: dict[str, dict[str, ServedModel | ValueError]] = {}
        self._fetching: set[tuple[str, str]] = set()
        self.created = int(time.time())
        self.has_been_ready = False
        """Never unset: a gateway that left its Service could neither hold a request nor say what is wrong."""
        self.configure(models)

    def configure(self, models: Sequence[GatewayModel]) -> None:
        same = {
            it.name
            for it in models
            if it.name in self._settings and self._settings[it.name].chat_template == it.chat_template
        }
        self._versions = {it.name: self._versions[it.name] if it.name in same else {} for it in models}
        self._settings = {it.name: it for it in models}
        self._fleet.announce()

    @property
    def names(self) -> Collection[str]:
        return self._settings.keys()

    def settings(self, name: str) -> GatewayModel:
        if name not in self._settings:
            message = f'There is no model "{name[:200]}". The models are: {", ".join(self.names)}.'
            raise ServingError(404, message, code="model_not_found", param="model")
        return self._settings[name]

    async def model(self, name: str, stages: Collection[Role]) -> ServedModel:
        """Held until the model can be answered. Of two versions, one that has pods for `stages` is preferred."""
        version = await self._fleet.hold(name, stages, lambda: self._version(self.settings(name).name, stages))
        if isinstance(version, ValueError):
            raise load_failure(name, str(version))
        return version

    def known(self) -> list[ServedModel]:
        return [it for name in self.names if isinstance(it := self._version(name, list(Role)), ServedModel)]

    def abilities(self, name: str) -> dict[str, object]:
        """Nothing, until its card is known."""
        if not isinstance(model := self._version(name, list(Role)) or self._last(name), ServedModel):
            return {}
        card, settings = model.card, self._settings[name]
        if card.task != "chat":
            return {"task": card.task}
        takes = {"text": True, "image": card.image_token, "audio": card.audio_token or settings.transcribe_with}
        return {
            "task": card.task,
            "max_model_len": card.context,
            "input_modalities": [kind for kind, able in takes.items() if able],
            "output_modalities": ["text", "audio"] if settings.speak_with else ["text"],
        }

    def availability(self, name: str) -> Availability:
        version = self._version(name, list(Role))
        if isinstance(version, ValueError):
            return Availability("failed", str(version))
        pods, known = self._fleet.pods, version or self._last(name)
        stages = _stages(known.card) if isinstance(known, ServedModel) else [policy.home(pods, name)]
        found = policy.availability(pods, name, stages)
        if version is None and found.state in ANSWERABLE:  # its card is on its way
            return Availability("asleep" if policy.home(pods, name) in self._fleet.sleepers else "loading")
        if found.state in ("unavailable", "loading") and policy.is_asleep(pods, name, stages, self._fleet.sleepers):
            return Availability("asleep")
        return found

    async def watch(self) -> None:
        """Fetches each card as soon as a pod has it, so that no request pays for building a tokenizer."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                pods = self._fleet.pods
                for name in self.names:
                    for fingerprint in policy.fingerprints(pods, name):
                        if fingerprint not in self._versions[name] and (name, fingerprint) not in self._fetching:
                            self._fetching.add((name, fingerprint))
                            pod = random.choice(policy.able(pods, policy.home(pods, name), name, fingerprint))
                            tasks.create_task(self._fetch(pod, name, fingerprint))
                if not self.has_been_ready:
                    self.has_been_ready = any(
                        self.availability(name).state in (*ANSWERABLE, "asleep") for name in self.names
                    )
                await self._fleet.changed()

    def _last(self, name: str) -> ServedModel | ValueError | None:
        """For when no pod has it now."""
        return next(reversed(self._versions[name].values()), None)

    def _version(self, name: str, stages: Collection[Role]) -> ServedModel | ValueError | None:
        pods, known = self._fleet.pods, self._versions[name]
        complete = [policy.complete_version(pods, name, wanted) for wanted in ([Role.PREFILL, *stages], stages)]
        in_order = [*complete, *policy.fingerprints(pods, name)]
        return next((known[fingerprint] for fingerprint in in_order if fingerprint in known), None)

    async def _fetch(self, pod: WorkerPod, name: str, fingerprint: str) -> None:
        try:
            async with asyncio.timeout(CARD_SECONDS), self._client.call(pod.address, CardRequest(name)) as replies:
                card = await replies.next(Card)
            version = await asyncio.to_thread(_built, settings := self._settings[name], card)
            if self._settings.get(name) != settings:
                return
            in_use = policy.fingerprints(self._fleet.pods, name)
            kept = {other: known for other, known in self._versions[name].items() if other in in_use}
            self._versions[name] = {**kept, card.fingerprint: version}
            if card.fingerprint == fingerprint:  # or else the report is stale, and asking again at once would spin
                self._fleet.announce()
        except Exception as error:  # the next report brings another try, and the other models must go on serving
            _log.warning('The card of model "%s" could not be read from %s: %r', name, pod.address, error)
        finally:
            self._fetching.discard((name, fingerprint))


def _built(settings: GatewayModel, card: Card) -> ServedModel | ValueError:
    try:
        return ServedModel.of(settings.name, card, settings.chat_template)
    except ValueError as error:
        return ValueError(str(error))  # without the traceback, which holds the card
    finally:
        heap.trim()  # reading a tokenizer frees twice the memory that it keeps


def _stages(card: Card) -> list[Role]:
    """Those that it cannot do without. Decode can stand in for prefill."""
    if card.scoring:
        return [Role.PREFILL]
    if card.speech:
        return [Role.DECODE, Role.AUDIO] if card.speech.talker else [Role.AUDIO]
    encoders = {Role.VISUAL: card.image_token, Role.AUDIO: card.audio_token or card.transcription}
    return [Role.DECODE, *(stage for stage, needed in encoders.items() if needed)]
