"""The worker pods: finding them, following their reports, and waiting until they can serve."""

import asyncio
import contextlib
import itertools
import logging
import socket
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import GatewaySettings
from quartet_server.gateway.metrics import Metrics
from quartet_server.gateway.routing.policy import Availability, WorkerPod, availability, known_home
from quartet_server.wire.affinity import AffinityIndex
from quartet_server.wire.client import WorkerClient, WorkerLostError
from quartet_server.wire.errors import ServingError

T = TypeVar("T")

REPORT_INTERVAL = 1.0
HURRIED_INTERVAL = 0.1
WANTED_SECONDS = 10  # the operator reads the gateway more often than this

_log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, settings: GatewaySettings, client: WorkerClient, metrics: Metrics) -> None:
        self.sleepers = settings.sleepers
        self.hold_seconds = settings.hold_seconds
        self._client = client
        self._metrics = metrics
        self._listed: dict[str, set[str]] = {entry: set() for entries in settings.workers.values() for entry in entries}
        self._pods: dict[str, WorkerPod] = {}
        self._turn = itertools.count(1)
        self._changed = asyncio.Event()
        self._hurry = asyncio.Event()
        self._holds: Counter[Role] = Counter()
        self._wanted_at: dict[Role, float] = {}

    @property
    def pods(self) -> Collection[WorkerPod]:
        return self._pods.values()

    @property
    def wanted(self) -> list[Role]:
        """The stages that requests are held for, or have just asked for. The operator wakes them."""
        recent = {stage for stage, at in self._wanted_at.items() if time.monotonic() - at < WANTED_SECONDS}
        return [stage for stage in Role if self._holds[stage] or stage in recent]

    def want(self, *stages: Role) -> None:
        self._wanted_at.update(dict.fromkeys(stages, time.monotonic()))

    async def watch(self) -> None:
        """Each name and each pod has its own task, so that one that hangs delays no other."""
        async with asyncio.TaskGroup() as tasks:
            for entry in self._listed:
                tasks.create_task(self._discover(entry, tasks))

    async def changed(self) -> None:
        await self._changed.wait()

    def announce(self) -> None:
        """Has those who wait look again."""
        _pulse(self._changed)

    async def hold(self, model: str, stages: Collection[Role], find: Callable[[], T | None]) -> T:
        """What `find` gives, as soon as it gives anything. A 503 if the model has failed, or at the deadline.

        The model's home is waited for too, once a pod has said which that is.
        """

        def state() -> Availability:
            needed = [*stages, *filter(None, [known_home(self.pods, model)])] or [Role.DECODE]
            self.want(*needed)
            return availability(self.pods, model, needed)

        self.want(*stages)
        if (found := find()) is not None:
            return found
        with self._holding(stages or [Role.DECODE]), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.hold_seconds):
                _pulse(self._hurry)
                while (found := find()) is None:
                    if (now := state()).state == "failed":
                        raise load_failure(model, now.error)
                    await self.changed()
                return found
        reason = state().error or "It is still loading."
        message = f'Model "{model}" was not ready within {self.hold_seconds:g} seconds. {reason}'
        raise ServingError(503, message, code="model_not_ready")

    @contextlib.contextmanager
    def _holding(self, stages: Collection[Role]) -> Iterator[None]:
        self._holds.update(stages)
        try:
            with self._metrics.held.track_inprogress():
                yield
        finally:
            self._holds.subtract(stages)

    @contextlib.contextmanager
    def using(self, pod: WorkerPod) -> Iterator[None]:
        """Counts a call from the moment that its pod is chosen, so that a burst spreads out."""
        pod.calls += 1
        pod.last_chosen = next(self._turn)
        try:
            yield
        finally:
            pod.calls -= 1

    def doubt(self, pod: WorkerPod) -> None:
        """Sends the pod nothing more until it has reported again, which it is asked to do at once."""
        pod.doubts += 1
        _pulse(self._hurry)

    async def _discover(self, entry: str, tasks: asyncio.TaskGroup) -> None:
        while True:
            self._listed[entry] = await _resolve(entry)
            for address in self._listed[entry] - self._pods.keys():
                self._pods[address] = WorkerPod(address)
                tasks.create_task(self._follow(self._pods[address]))
            await self._pause()

    async def _follow(self, pod: WorkerPod) -> None:
        """A pod is forgotten only when it is both silent and unlisted, so an outage of DNS loses none."""
        while pod.report or any(pod.address in addresses for addresses in self._listed.values()):
            doubts = pod.doubts
            try:
                pod.report = await self._client.report(pod.address)
                pod.calls_at_report = pod.calls
            except WorkerLostError:
                if pod.report:
                    _log.warning("The %s pod at %s has stopped answering", pod.report.role, pod.address)
                pod.report, pod.history = None, AffinityIndex()
            pod.doubts -= doubts
            self.announce()
            await self._pause(hurried=pod.doubted)
        del self._pods[pod.address]

    async def _pause(self, hurried: bool = False) -> None:
        """However many requests ask for a fresh report, a pod is asked once in a hurried interval."""
        spacing = asyncio.get_running_loop().time() + HURRIED_INTERVAL
        if not hurried and (any(pod.report for pod in self.pods) or (self.sleepers and not self._holds.total())):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REPORT_INTERVAL):
                    await self._hurry.wait()
        await asyncio.sleep(spacing - asyncio.get_running_loop().time())


def load_failure(model: str, cause: str | None) -> ServingError:
    return ServingError(503, f'Model "{model}" failed to load. {cause}', code="model_failed")


def _pulse(event: asyncio.Event) -> None:
    """Wakes those who wait now, and leaves the event unset for those who come later."""
    event.set()
    event.clear()


async def _resolve(entry: str) -> set[str]:
    host, _, port = entry.rpartition(":")
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except OSError:
        return set()  # a headless Service with no pods has no name
    return {f"[{at[0]}]:{port}" if family == socket.AF_INET6 else f"{at[0]}:{port}" for family, *_, at in found}
