"""One pass over one ModelDeployment: converge its children, read its pods' reports, write its status, and act."""

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import replace
from datetime import UTC, datetime

import aiohttp

from quartet_operator.health import GATEWAY_STATUS_PATH, GatewayView
from quartet_operator.kube import rollout
from quartet_operator.kube.api import Api, ApiError
from quartet_operator.kube.children import Children, NotAppliedError
from quartet_operator.kube.names import MANAGER, Object, Owner
from quartet_operator.kube.objects import Circumstances, desired_objects
from quartet_operator.kube.pods import Images
from quartet_operator.kube.policies import Network
from quartet_operator.kube.status import Observation, next_status, notices
from quartet_operator.kube.troubles import Trouble, is_current, is_ready, role_of
from quartet_operator.memory.controller import Steward
from quartet_operator.notice import Notice
from quartet_operator.plan import GATEWAY, hub_source, memory_policy
from quartet_operator.reports import http_url, read_report, send_order
from quartet_operator.scaling import Scaler
from quartet_operator.spec.manifest import validate
from quartet_operator.spec.resource import API_VERSION, KIND, Spec
from quartet_operator.spec.rules import SpecError
from quartet_operator.spec.status import Status
from quartet_server.contract.report import REPORT_PATH, WorkerReport
from quartet_server.contract.roles import Role, placement
from quartet_server.contract.settings import PORT

RESYNC_SECONDS = 30
REPORT_SECONDS = 3
UNSETTLED_REPORT_SECONDS = 1

logger = logging.getLogger(__name__)


class Reconciler:
    """An event only wakes it, and it then reads the API server: kopf's indexes miss deletions between two watches."""

    def __init__(
        self, api: Api, http: aiohttp.ClientSession, images: Images, network: Network | None, namespace: str, name: str
    ) -> None:
        self._api = api
        self._http = http
        self._images = images
        self._network = network
        self._children = Children(api, Owner(name, namespace))
        self._scalers: dict[Role, Scaler] = {}
        self._version_at = 0.0
        self._readings: list[rollout.Reading] = []
        self._seen: Observation | None = None
        self._seen_at = 0.0
        self._status = Status()
        self._reports: dict[tuple[str, int], WorkerReport | GatewayView] = {}
        self._steward = Steward(lambda url, order: send_order(http, url, order, self._children.token))

    async def __call__(self, changed: bool) -> float | None:
        if changed or time.monotonic() - self._seen_at > RESYNC_SECONDS:
            self._seen, self._seen_at = await self._converge(), time.monotonic()
        if self._seen is None:
            return None
        workers = await self._read_reports(self._seen.pods)
        seen = replace(self._seen, reports=list(self._reports.values()))
        status = next_status(seen, self._status, _now())
        if status != self._status:
            await self._write(status)
        if seen.spec:
            for notice in await self._steward.tend(workers, memory_policy(seen.spec)):
                await self._announce(notice)
            if await self._scale(seen.spec, workers) | self._review(seen, seen.spec):
                self._seen_at = -math.inf
                return 0
        return UNSETTLED_REPORT_SECONDS if status.holds("Progressing") else REPORT_SECONDS

    async def _converge(self) -> Observation | None:
        owner = self._children.owner
        resource = await self._api.get(KIND, owner.namespace, owner.name)
        if resource is None or "deletionTimestamp" in resource["metadata"]:
            return None
        if resource["metadata"]["uid"] != owner.uid:
            owner = replace(owner, uid=resource["metadata"]["uid"])
            self._children, self._scalers = Children(self._api, owner), {}
        self._status = Status.model_validate(resource.get("status", {}))
        pods, _ = await asyncio.gather(self._api.find("Pod", owner.namespace, owner.mark), self._children.read())

        generation, spec, refusal = resource["metadata"]["generation"], None, None
        try:
            spec = validate(resource).spec
            spec = await self._apply(spec, generation, pods)
        except SpecError as error:
            refusal = Trouble("InvalidSpec", str(error))
        except NotAppliedError as error:
            refusal = error.trouble
        record = self._children.record or rollout.Record()
        if refusal and record.current:  # its pods go on, and are still scaled
            with contextlib.suppress(SpecError, NotAppliedError):
                spec = await self._run(record, pods)
        elif record.rejection:
            message = f"The last good version runs again, until the spec or the images change. {record.rejection.cause}"
            refusal = Trouble("RolledBack", message)
        sources = {it.served_name: hub_source(it.uri) for it in spec.models} if spec else {}
        commits = {
            name: record.commits[it.origin] for name, it in sources.items() if it and it.origin in record.commits
        }
        return Observation(owner, generation, spec, refusal, self._children.deployments, pods, [], commits)

    async def _apply(self, spec: Spec, generation: int, pods: list[Object]) -> Spec:
        before = self._children.record or rollout.Record()
        running = await self._run(record := rollout.choose(before, spec, self._images, generation), pods)
        if record.current != before.current or not self._version_at:
            self._version_at = time.monotonic()
        self._children.record = record
        return running

    async def _run(self, record: rollout.Record, pods: list[Object]) -> Spec:
        """Applies the record's current version."""
        assert record.current is not None
        children, spec = self._children, rollout.spec_of(record.current)
        live = {role_of(it): it["spec"]["replicas"] for it in children.deployments}
        policies = {
            role: it.autoscaling for role, it in spec.roles.items() if it.autoscaling and not it.autoscaling.external
        }
        self._scalers = {role: self._scalers.get(role) or Scaler(live.get(role, 0)) for role in policies}
        given = Circumstances(
            self._network,
            {role: self._scalers[role].within(policy) for role, policy in policies.items()},
            record.model_dump_json(exclude_defaults=True),
            record.current.epoch,
            record.required,
            record.commits,
            children.settings_in_use(pods),
        )
        objects = desired_objects(children.owner, spec, record.current.images, children.token, given)
        for notice in await children.converge(objects):
            await self._announce(notice)
        return spec

    async def _scale(self, spec: Spec, workers: dict[str, WorkerReport | None]) -> bool:
        """Whether a role's count has changed."""
        gateways = [report for _, report in self._readings if isinstance(report, GatewayView)]
        wanted, changed = {placement(spec.roles)[stage] for it in gateways for stage in it.wanted}, False
        for role, scaler in self._scalers.items():
            if role in spec.roles and (policy := spec.roles[role].autoscaling):
                urls = [_url(pod) for pod, _ in self._readings if role_of(pod) == role and is_ready(pod)]
                before, readings = scaler.replicas, [workers.get(url) for url in urls]
                if scaler.update(policy, readings, role in wanted, time.monotonic()) != before:
                    changed = True
                    await self._announce(Notice("Scaled", f"Scaled {role} from {before} to {scaler.replicas}."))
        return changed

    def _review(self, seen: Observation, spec: Spec) -> bool:
        """Whether the record has changed."""
        if (before := self._children.record) is None:
            return False
        record = rollout.pin(before, spec, (it for it in seen.reports if isinstance(it, WorkerReport)))
        age = time.monotonic() - self._version_at
        self._children.record = rollout.judge(
            record, seen.generation, seen.deployments, self._readings, self._status, age
        )
        return self._children.record != before

    async def _read_reports(self, pods: list[Object]) -> dict[str, WorkerReport | None]:
        """Returns what each ready worker has just said, by its URL.

        For the status, a process that misses one reading keeps its last report: the probes say whether it is gone.
        """
        running = {_process(pod): pod for pod in pods if is_current(pod) and pod.get("status", {}).get("podIP")}
        readings = await asyncio.gather(*map(self._read_report, running.values()))
        self._reports = {
            process: report
            for process, reading in zip(running, readings, strict=True)
            if (report := reading or self._reports.get(process))
        }
        self._readings = [(pod, self._reports.get(process)) for process, pod in running.items()]
        self._readings += [(pod, None) for pod in pods if is_current(pod) and not pod.get("status", {}).get("podIP")]
        return {
            _url(pod): reading
            for pod, reading in zip(running.values(), readings, strict=True)
            if role_of(pod) != GATEWAY and is_ready(pod) and not isinstance(reading, GatewayView)
        }

    async def _read_report(self, pod: Object) -> WorkerReport | GatewayView | None:
        url, token = _url(pod), self._children.token
        if role_of(pod) == GATEWAY:
            return await read_report(self._http, url + GATEWAY_STATUS_PATH, GatewayView, token)
        return await read_report(self._http, url + REPORT_PATH, WorkerReport, token)

    async def _write(self, status: Status) -> None:
        owner = self._children.owner
        body = {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": {"name": owner.name, "namespace": owner.namespace, "uid": owner.uid},
            "status": status.model_dump(by_alias=True, exclude_none=True),
        }
        await self._api.apply(body, subresource="status")
        previous, self._status = self._status, status
        for notice in notices(previous, status):
            await self._announce(notice)

    async def _announce(self, notice: Notice) -> None:
        owner, now = self._children.owner, _now()
        logger.info("%s/%s: %s: %s", owner.namespace, owner.name, notice.reason, notice.message)
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{owner.name}-", "namespace": owner.namespace},
            "involvedObject": owner.reference() | {"namespace": owner.namespace},
            "type": "Warning" if notice.warning else "Normal",
            "reason": notice.reason,
            "message": notice.message,
            "source": {"component": MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._api.create(event)
        except ApiError as error:  # a quota on Events must not hold up the pass
            logger.warning("%s/%s: the Event was refused: %s", owner.namespace, owner.name, error)


def _url(pod: Object) -> str:
    return http_url(pod["status"].get("podIP", ""), PORT)


def _process(pod: Object) -> tuple[str, int]:
    return pod["metadata"]["uid"], sum(it["restartCount"] for it in pod["status"].get("containerStatuses", []))


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
