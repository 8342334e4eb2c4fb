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
from quartet_server.gateway.metrics import GatewayMetrics
from quartet_server.gateway.routing.policy import Availability, WorkerPod, availability, known_home
from quartet_server.wire.affinity import AffinityIndex
from quartet_server.wire.client import WorkerClient, WorkerLostError
from quartet_server.wire.errors import ServingError

T = TypeVar("T")

REPORT_INTERVAL = 1.0
HURRIED_INTERVAL = 0.1  # while a request waits for news, or no pod answers
WANTED_SECONDS = 10  # the operator reads the gateway more often than this

_log = logging.getLogger(__name__)


class PodDirectory:
    """The worker pods behind the settings' DNS names, each with its latest report."""

    def __init__(self, settings: GatewaySettings, client: WorkerClient, metrics: GatewayMetrics) -> None:
        self.sleepers = settings.sleepers
        """The stages that may be scaled to zero."""
        self._hold_seconds = settings.hold_seconds
        self._client = client
        self._metrics = metrics
        self._listed: dict[str, set[str]] = {entry: set() for entries in settings.workers.values() for entry in entries}
        """The addresses that each `host:port` of the settings last resolved to."""
        self._pods: dict[str, WorkerPod] = {}
        self._call_numbers = itertools.count(1)
        self._changed = asyncio.Event()
        self._hurry = asyncio.Event()
        self._held_requests: Counter[Role] = Counter()
        self._wanted_at: dict[Role, float] = {}

    @property
    def pods(self) -> Collection[WorkerPod]:
        return self._pods.values()

    @property
    def wanted(self) -> list[Role]:
        """The stages that requests are held for, or have just asked for. The operator wakes them."""
        now = time.monotonic()
        recent = {stage for stage, wanted_at in self._wanted_at.items() if now - wanted_at < WANTED_SECONDS}
        return [stage for stage in Role if self._held_requests[stage] or stage in recent]

    def want(self, *stages: Role) -> None:
        self._wanted_at.update(dict.fromkeys(stages, time.monotonic()))

    async def watch(self) -> None:
        """Follows the pods until cancelled. Each name and each pod has a task, so one that hangs delays no other."""
        async with asyncio.TaskGroup() as tasks:
            for entry in self._listed:
                tasks.create_task(self._discover(entry, tasks))

    async def changed(self) -> None:
        """Waits for the next report or announcement."""
        await self._changed.wait()

    def announce(self) -> None:
        """Wakes everything that waits in `changed`, so that it looks at the pods again."""
        _pulse(self._changed)

    async def hold(self, model: str, stages: Collection[Role], find: Callable[[], T | None]) -> T:
        """Holds a request until `find` returns something other than None, and returns that.

        `find` is asked again after every report. A 503 is raised if the model has failed to load, or when the
        settings' `hold_seconds` have passed. The model's home stage is waited for too, once a pod has named it.
        """
        self.want(*stages)
        result = find()
        if result is not None:
            return result
        with self._holding(stages or [Role.DECODE]), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._hold_seconds):
                _pulse(self._hurry)
                while True:
                    result = find()
                    if result is not None:
                        return result
                    current = self._want_and_check(model, stages)
                    if current.state == "failed":
                        raise load_failure(model, current.error)
                    await self.changed()
        reason = self._want_and_check(model, stages).error or "It is still loading."
        message = f'Model "{model}" was not ready within {self._hold_seconds:g} seconds. {reason}'
        raise ServingError(503, message, code="model_not_ready")

    @contextlib.contextmanager
    def using(self, pod: WorkerPod) -> Iterator[None]:
        """Counts a call from the moment that its pod is chosen, so that a burst spreads out."""
        pod.calls += 1
        pod.last_chosen = next(self._call_numbers)
        try:
            yield
        finally:
            pod.calls -= 1

    def mark_suspect(self, pod: WorkerPod) -> None:
        """Sends the pod nothing more until it has reported again, which it is asked to do at once."""
        pod.suspicions += 1
        _pulse(self._hurry)

    def _want_and_check(self, model: str, stages: Collection[Role]) -> Availability:
        """Asks for every stage that a held request needs, and says how far they are from serving it."""
        home = known_home(self.pods, model)
        needed = [*stages, home] if home else list(stages or [Role.DECODE])
        self.want(*needed)
        return availability(self.pods, model, needed)

    @contextlib.contextmanager
    def _holding(self, stages: Collection[Role]) -> Iterator[None]:
        self._held_requests.update(stages)
        try:
            with self._metrics.held.track_inprogress():
                yield
        finally:
            self._held_requests.subtract(stages)

    async def _discover(self, entry: str, tasks: asyncio.TaskGroup) -> None:
        """Resolves one name again and again, and starts to follow each new pod behind it."""
        while True:
            self._listed[entry] = await _resolve(entry)
            for address in self._listed[entry] - self._pods.keys():
                self._pods[address] = WorkerPod(address)
                tasks.create_task(self._follow(self._pods[address]))
            await self._pause()

    async def _follow(self, pod: WorkerPod) -> None:
        """Polls a pod's report. A pod is forgotten only when both silent and unlisted, so a DNS outage loses none."""
        while pod.report or any(pod.address in addresses for addresses in self._listed.values()):
            # A report clears only the suspicions from before it was asked for: it may predate a later failure.
            earlier_suspicions = pod.suspicions
            try:
                pod.report = await self._client.report(pod.address)
                pod.calls_at_report = pod.calls
            except WorkerLostError:
                if pod.report:
                    _log.warning("The %s pod at %s has stopped answering", pod.report.role, pod.address)
                pod.report = None
                pod.affinity = AffinityIndex()
            pod.suspicions -= earlier_suspicions
            self.announce()
            await self._pause(hurried=pod.suspect)
        del self._pods[pod.address]

    async def _pause(self, hurried: bool = False) -> None:
        """Waits between two polls. However many requests want a fresh report, they are a hurried interval apart."""
        loop = asyncio.get_running_loop()
        earliest = loop.time() + HURRIED_INTERVAL
        any_pod_answers = any(pod.report for pod in self.pods)
        may_be_asleep = bool(self.sleepers) and not self._held_requests.total()
        if not hurried and (any_pod_answers or may_be_asleep):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REPORT_INTERVAL):
                    await self._hurry.wait()
        await asyncio.sleep(earliest - loop.time())


def load_failure(model: str, cause: str | None) -> ServingError:
    return ServingError(503, f'Model "{model}" failed to load. {cause}', code="model_failed")


def _pulse(event: asyncio.Event) -> None:
    """Wakes the tasks that wait now, and leaves the event unset for those that come later."""
    event.set()
    event.clear()


async def _resolve(entry: str) -> set[str]:
    """Returns the `address:port` of every pod behind a `host:port`."""
    host, _, port = entry.rpartition(":")
    try:
        records = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except OSError:
        return set()  # a headless Service with no pods has no name
    return {
        f"[{address[0]}]:{port}" if family == socket.AF_INET6 else f"{address[0]}:{port}"
        for family, *_, address in records
    }
