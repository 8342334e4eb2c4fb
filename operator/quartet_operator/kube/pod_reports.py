"""Polls the pods of one resource for their reports, and remembers the last one of each."""

import asyncio
from typing import NamedTuple

import aiohttp

from quartet_operator.health import GATEWAY_STATUS_PATH, GatewayView
from quartet_operator.kube.names import KubeObject, role_of
from quartet_operator.kube.trial import PodWithReport
from quartet_operator.kube.workloads import is_active, is_ready, is_terminating
from quartet_operator.plan import GATEWAY
from quartet_operator.reports import http_url, read_report
from quartet_server.contract.report import REPORT_PATH, WorkerReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import PORT


class _Process(NamedTuple):
    """One run of a pod's containers. A report says nothing about the process that follows a restart."""

    pod_uid: str
    restarts: int


class PodReports:
    """The pods' reports, in two views that differ in how they treat a pod that has just failed to answer.

    The status and the rollout use `last_known`, in which such a pod keeps its last report: its probes say whether it is
    gone. The memory controller and the autoscaler use the fresh reports, since they must not act on old figures.
    """

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self.last_known: list[PodWithReport] = []
        """Every active pod, with the last report of the process that now runs in it."""
        self.fresh_from_workers: dict[str, WorkerReport | None] = {}
        """What each ready worker said in the latest poll, by its URL. It is None for one that did not answer."""
        self.fresh_from_gateways: list[GatewayView | None] = []
        """What each ready gateway said in the latest poll, with None for one that did not answer."""
        self.wanted: set[Role] = set()
        """The stages for which some gateway has a request. One that is stopping counts, as it may still hold some."""
        self._http = http
        self._by_process: dict[_Process, WorkerReport | GatewayView] = {}

    async def poll(self, pods: list[KubeObject], token: str) -> None:
        """Asks all of these pods at once, and brings both views up to date."""
        active = [pod for pod in pods if is_active(pod)]
        reachable = [pod for pod in active if _has_address(pod)]
        stopping = [pod for pod in pods if is_stopping_gateway(pod)]
        answers, last_words = await asyncio.gather(self._read_all(reachable, token), self._read_all(stopping, token))

        earlier = self._by_process
        self._by_process = {}
        self.last_known = []
        self.fresh_from_workers = {}
        self.fresh_from_gateways = []
        for pod, answer in zip(reachable, answers, strict=True):
            process = _process_in(pod)
            report = answer or earlier.get(process)
            if report:
                self._by_process[process] = report
            self.last_known.append((pod, report))
            if _serves(pod, report) and not isinstance(answer, GatewayView):
                self.fresh_from_workers[_url(pod)] = answer
            if role_of(pod) == GATEWAY and is_ready(pod) and not isinstance(answer, WorkerReport):
                self.fresh_from_gateways.append(answer)
        self.last_known += [(pod, None) for pod in active if not _has_address(pod)]
        gateways = [report for report in (*self.last_known_reports(), *last_words) if isinstance(report, GatewayView)]
        self.wanted = {stage for gateway in gateways for stage in gateway.wanted}

    def last_known_reports(self) -> list[WorkerReport | GatewayView]:
        """The reports of `last_known`, without their pods."""
        return list(self._by_process.values())

    def fresh_from_role(self, role: str) -> list[WorkerReport | None]:
        """What each ready pod of one role said in the latest poll, with None for one that did not answer."""
        ready_pods = [pod for pod, report in self.last_known if role_of(pod) == role and _serves(pod, report)]
        return [self.fresh_from_workers.get(_url(pod)) for pod in ready_pods]

    def starting_in_role(self, role: str) -> list[WorkerReport]:
        """The last reports of those pods of one role that are not ready."""
        reports = [report for pod, report in self.last_known if role_of(pod) == role and not is_ready(pod)]
        return [report for report in reports if isinstance(report, WorkerReport)]

    async def _read_all(self, pods: list[KubeObject], token: str) -> list[WorkerReport | GatewayView | None]:
        return await asyncio.gather(*(self._read(pod, token) for pod in pods))

    async def _read(self, pod: KubeObject, token: str) -> WorkerReport | GatewayView | None:
        if role_of(pod) == GATEWAY:
            return await read_report(self._http, _url(pod) + GATEWAY_STATUS_PATH, GatewayView, token)
        return await read_report(self._http, _url(pod) + REPORT_PATH, WorkerReport, token)


def _serves(pod: KubeObject, report: WorkerReport | GatewayView | None) -> bool:
    """Whether the pod is a ready worker that takes requests. A group's leader speaks for its followers."""
    is_follower = isinstance(report, WorkerReport) and report.follower is not None
    return role_of(pod) != GATEWAY and is_ready(pod) and not is_follower


def is_stopping_gateway(pod: KubeObject) -> bool:
    return role_of(pod) == GATEWAY and is_terminating(pod) and _has_address(pod)


def _has_address(pod: KubeObject) -> bool:
    return bool(pod.get("status", {}).get("podIP"))


def _url(pod: KubeObject) -> str:
    return http_url(pod["status"].get("podIP", ""), PORT)


def _process_in(pod: KubeObject) -> _Process:
    restarts = sum(container["restartCount"] for container in pod["status"].get("containerStatuses", []))
    return _Process(pod["metadata"]["uid"], restarts)
