"""The control loop of one ModelDeployment.

The queue calls a `Reconciler` when an object of its resource changes, and every few seconds besides. One pass:

1. Syncs with the API server: it reads the resource, chooses the version to run (`rollout`), renders that version's
   objects (`objects`), and applies them (`children`). A pass that only the timer asked for skips this step.
2. Polls the pods for their reports (`pod_reports`).
3. Works out the status (`status`), and writes it if it has changed.
4. Acts on the reports: it runs the memory controller and the autoscalers, and reviews the rollout.

The autoscalers and the review change only what the reconciler remembers. They then ask for another pass at once, whose
first step applies the change. So the children are written from one place.
"""

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import replace
from datetime import UTC, datetime

import aiohttp

from quartet_operator.health import GatewayView
from quartet_operator.kube import rollout
from quartet_operator.kube.api import ApiError, KubeApi
from quartet_operator.kube.children import Children, NotAppliedError
from quartet_operator.kube.diagnosis import PodFailure
from quartet_operator.kube.names import MANAGER, KubeObject, Owner, role_of
from quartet_operator.kube.objects import RenderContext, desired_objects
from quartet_operator.kube.pod_reports import PodReports
from quartet_operator.kube.pods import Images
from quartet_operator.kube.policies import NetworkPeers
from quartet_operator.kube.rollout import RolloutState
from quartet_operator.kube.status import Observation, next_status, status_notices
from quartet_operator.memory.controller import MemoryController
from quartet_operator.notice import Notice
from quartet_operator.plan import hub_source, memory_policy
from quartet_operator.reports import send_order
from quartet_operator.scaling import Scaler
from quartet_operator.spec.manifest import validate
from quartet_operator.spec.resource import API_VERSION, KIND, Spec
from quartet_operator.spec.rules import SpecError
from quartet_operator.spec.status import Status
from quartet_server.contract.report import WorkerReport
from quartet_server.contract.roles import Role, placement

RESYNC_SECONDS = 30
"""The API server is read this often even if no watch has seen a change, in case one was missed."""
POLL_SECONDS = 3
PROGRESSING_POLL_SECONDS = 1

logger = logging.getLogger(__name__)


class Reconciler:
    """Runs the passes over one resource, and holds what must be remembered between them.

    A watch event only wakes the reconciler, which then reads the API server itself. kopf's indexes would be cheaper,
    but they miss the deletions that happen between two watches.
    """

    def __init__(
        self,
        api: KubeApi,
        http: aiohttp.ClientSession,
        images: Images,
        network_peers: NetworkPeers | None,
        namespace: str,
        name: str,
    ) -> None:
        self._api = api
        self._images = images
        self._network_peers = network_peers
        self._children = Children(api, Owner(name, namespace))
        self._reports = PodReports(http)
        self._memory_controller = MemoryController(
            lambda url, order: send_order(http, url, order, self._children.token)
        )
        self._scalers: dict[Role, Scaler] = {}
        self._status = Status()
        """The status that the API server has."""
        self._last_sync: Observation | None = None
        """What the last sync observed, without the pods' reports. It is None if the resource is gone."""
        self._synced_at = 0.0
        self._version_applied_at: float | None = None
        """When the current version was first applied by this process."""

    async def __call__(self, changed: bool) -> float | None:
        """Runs one pass. Returns the seconds until the next one, or None if the resource is gone."""
        if changed or time.monotonic() - self._synced_at > RESYNC_SECONDS:
            self._last_sync = await self._sync()
            self._synced_at = time.monotonic()
        if self._last_sync is None:
            return None

        await self._reports.poll(self._last_sync.pods, self._children.token)
        observation = replace(self._last_sync, reports=self._reports.last_known_reports())
        status = next_status(observation, self._status, _timestamp())
        if status != self._status:
            await self._write_status(status)

        spec = observation.spec
        if spec:
            for notice in await self._memory_controller.run_round(
                self._reports.fresh_from_workers, memory_policy(spec)
            ):
                await self._record_event(notice)
            replicas_changed = await self._autoscale(spec)
            rollout_changed = self._review_rollout(observation, spec)
            if replicas_changed or rollout_changed:
                self._synced_at = -math.inf  # the next pass must sync, to apply the change
                return 0
        return PROGRESSING_POLL_SECONDS if status.holds("Progressing") else POLL_SECONDS

    async def _sync(self) -> Observation | None:
        """Reads the resource and its children, and applies the version that should run. None means that it is gone."""
        owner = self._children.owner
        resource = await self._api.get(KIND, owner.namespace, owner.name)
        if resource is None or "deletionTimestamp" in resource["metadata"]:
            return None
        if resource["metadata"]["uid"] != owner.uid:  # this is the first pass, or the resource was made anew
            owner = replace(owner, uid=resource["metadata"]["uid"])
            self._children = Children(self._api, owner)
            self._scalers = {}
        self._status = Status.model_validate(resource.get("status", {}))
        pods, _ = await asyncio.gather(
            self._api.list_objects("Pod", owner.namespace, owner.managed_labels), self._children.read()
        )

        spec, spec_failure = await self._apply_resource(resource, pods)
        return Observation(
            owner=owner,
            generation=resource["metadata"]["generation"],
            spec=spec,
            spec_failure=spec_failure,
            deployments=self._children.deployments,
            pods=pods,
            reports=[],
            commits=_commits_by_model(spec, self._rollout_state) if spec else {},
        )

    @property
    def _rollout_state(self) -> RolloutState:
        return self._children.rollout_state or RolloutState()

    async def _apply_resource(
        self, resource: KubeObject, pods: list[KubeObject]
    ) -> tuple[Spec | None, PodFailure | None]:
        """Applies the resource's spec, or an earlier one if that cannot run.

        Returns the spec that the pods are to be judged by, and the reason if the resource's own spec does not run.
        """
        spec = None
        try:
            spec = validate(resource).spec
            spec = await self._roll_out(spec, resource["metadata"]["generation"], pods)
        except SpecError as error:
            failure = PodFailure("InvalidSpec", str(error))
        except NotAppliedError as error:
            failure = error.failure
        else:
            return spec, _rollback_failure(self._rollout_state)

        # The pods of the version before go on serving, so they must still be repaired and scaled.
        if self._rollout_state.current:
            with contextlib.suppress(SpecError, NotAppliedError):
                spec = await self._apply_current_version(self._rollout_state, pods)
        return spec, failure

    async def _roll_out(self, spec: Spec, generation: int, pods: list[KubeObject]) -> Spec:
        """Applies this spec, or the last good one if this was rolled back. Returns the one that it applied."""
        before = self._rollout_state
        state = rollout.choose_version(before, spec, self._images, generation)
        applied_spec = await self._apply_current_version(state, pods)
        # The new state is kept only now, so that a spec which the API server refuses never becomes the current version.
        self._children.rollout_state = state
        if state.current != before.current or self._version_applied_at is None:
            self._version_applied_at = time.monotonic()
        return applied_spec

    async def _apply_current_version(self, state: RolloutState, pods: list[KubeObject]) -> Spec:
        """Renders and applies the state's current version, and stores the state in the Secret. Returns its spec."""
        version = state.current
        assert version is not None
        spec = version.parsed_spec()
        context = RenderContext(
            network_peers=self._network_peers,
            autoscaled_replicas=self._match_scalers_to(spec),
            rollout_state=state.model_dump_json(exclude_defaults=True),
            epoch=version.epoch,
            required_models=state.required_models,
            commits=state.commits,
            settings_in_use=self._children.settings_in_use(pods),
        )
        objects = desired_objects(self._children.owner, spec, version.images, self._children.token, context)
        for notice in await self._children.converge(objects):
            await self._record_event(notice)
        return spec

    def _match_scalers_to(self, spec: Spec) -> dict[Role, int]:
        """Keeps one scaler for each role that the operator scales, and returns each one's count within its bounds.

        A new scaler starts from the count that the Deployment has, so that restarting the operator resizes nothing.
        """
        live_replicas = {
            role_of(deployment): deployment["spec"]["replicas"] for deployment in self._children.deployments
        }
        scalers = {}
        replicas = {}
        for role, workers in spec.roles.items():
            if workers.autoscaling and not workers.autoscaling.external:
                scalers[role] = self._scalers.get(role) or Scaler(live_replicas.get(role, 0))
                replicas[role] = scalers[role].clamp(workers.autoscaling)
        self._scalers = scalers
        return replicas

    async def _autoscale(self, spec: Spec) -> bool:
        """Gives each scaler its role's reports. Returns whether any role's count has changed."""
        gateways = [report for report in self._reports.last_known_reports() if isinstance(report, GatewayView)]
        host_of_stage = placement(spec.roles)
        wanted_roles = {host_of_stage[stage] for gateway in gateways for stage in gateway.wanted}
        changed = False
        for role, scaler in self._scalers.items():
            policy = spec.roles[role].autoscaling if role in spec.roles else None
            if policy is None:
                continue
            before = scaler.replicas
            after = scaler.update(policy, self._reports.fresh_from_role(role), role in wanted_roles, time.monotonic())
            if after != before:
                changed = True
                await self._record_event(Notice("Scaled", f"Scaled {role} from {before} to {after}."))
        return changed

    def _review_rollout(self, observation: Observation, spec: Spec) -> bool:
        """Pins commits, and accepts or rejects the version on trial. Returns whether the rollout state has changed."""
        before = self._children.rollout_state
        if before is None:
            return False
        workers = [report for report in observation.reports if isinstance(report, WorkerReport)]
        state = rollout.pin_commits(before, spec, workers)
        age = time.monotonic() - (self._version_applied_at or 0)
        state = rollout.review(
            state, observation.generation, observation.deployments, self._reports.last_known, self._status, age
        )
        self._children.rollout_state = state
        return state != before

    async def _write_status(self, status: Status) -> None:
        """Writes the status, and records an Event for each change in it that a user should hear of."""
        owner = self._children.owner
        body = {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": {"name": owner.name, "namespace": owner.namespace, "uid": owner.uid},
            "status": status.model_dump(by_alias=True, exclude_none=True),
        }
        await self._api.apply(body, subresource="status")
        previous = self._status
        self._status = status
        for notice in status_notices(previous, status):
            await self._record_event(notice)

    async def _record_event(self, notice: Notice) -> None:
        """Logs the notice, and makes it an Event of the resource."""
        owner = self._children.owner
        logger.info("%s/%s: %s: %s", owner.namespace, owner.name, notice.reason, notice.message)
        try:
            await self._api.create(_event(owner, notice))
        except ApiError as error:  # a quota on Events must not hold up the pass
            logger.warning("%s/%s: the Event was refused: %s", owner.namespace, owner.name, error)


def _rollback_failure(state: RolloutState) -> PodFailure | None:
    if state.rejection is None:
        return None
    message = f"The last good version runs again, until the spec or the images change. {state.rejection.cause}"
    return PodFailure("RolledBack", message)


def _commits_by_model(spec: Spec, state: RolloutState) -> dict[str, str]:
    commits = {}
    for model in spec.models:
        source = hub_source(model.uri)
        if source and source.origin in state.commits:
            commits[model.served_name] = state.commits[source.origin]
    return commits


def _event(owner: Owner, notice: Notice) -> KubeObject:
    now = _timestamp()
    return {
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


def _timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
