"""The control loop of one ModelDeployment.

The queue calls a `Reconciler` when an object of its resource changes, and every few seconds besides. One pass:

1. Syncs with the API server: it reads the resource, chooses the version to run (`rollout`), renders that version's
   objects (`objects`), and applies them (`children`). A pass that only the timer asked for skips this step.
2. Polls the pods for their reports (`pod_reports`), and reads the Events of those that are stuck (`pod_events`).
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

from quartet_operator.aliases import key_secrets
from quartet_operator.kube import rollout
from quartet_operator.kube.api import ApiError, KubeApi
from quartet_operator.kube.children import Children, NotAppliedError
from quartet_operator.kube.default_requests import DEFAULTED_RESOURCES, governed_resources
from quartet_operator.kube.diagnosis import PodFailure
from quartet_operator.kube.groups import nodes_of
from quartet_operator.kube.names import MANAGER, KubeObject, Owner, role_of
from quartet_operator.kube.objects import RenderContext, desired_objects
from quartet_operator.kube.pod_events import PodEvents
from quartet_operator.kube.pod_reports import PodReports, is_stopping_gateway
from quartet_operator.kube.pods import Images, PodRules
from quartet_operator.kube.policies import NetworkPeers
from quartet_operator.kube.rollout import RolloutState
from quartet_operator.kube.status import Observation, next_status, status_notices
from quartet_operator.kube.target_keys import TargetKeys, read_target_keys
from quartet_operator.kube.trial import TrialClock
from quartet_operator.memory.controller import MemoryController
from quartet_operator.notice import Notice
from quartet_operator.plan import memory_policy
from quartet_operator.reports import send_order
from quartet_operator.scaling import Scaler, is_fetching
from quartet_operator.sources import remote_source
from quartet_operator.spec.gateway import GatewayAutoscalingSpec
from quartet_operator.spec.manifest import validate
from quartet_operator.spec.resource import API_VERSION, KIND, Spec
from quartet_operator.spec.rules import SpecError
from quartet_operator.spec.status import Status
from quartet_server.contract.report import WorkerReport
from quartet_server.contract.roles import placement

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
        pod_rules: PodRules,
    ) -> None:
        self._api = api
        self._images = images
        self._network_peers = network_peers
        self._pod_rules = pod_rules
        self._children = Children(api, Owner(name, namespace))
        self._reports = PodReports(http)
        self._events = PodEvents(api)
        self._memory_controller = MemoryController(
            lambda url, order: send_order(http, url, order, self._children.token)
        )
        self._scalers: dict[str, Scaler] = {}
        self._target_keys = TargetKeys()
        self._status = Status()
        """The status that the API server has."""
        self._last_sync: Observation | None = None
        """What the last sync observed, without the pods' reports. It is None if the resource is gone."""
        self._synced_at = 0.0
        self._trial_clock: TrialClock | None = None
        """It starts when this process first applies the current version, and again when that is resumed."""

    async def __call__(self, changed: bool) -> float | None:
        """Runs one pass. Returns the seconds until the next one, or None if the resource is gone."""
        if changed or time.monotonic() - self._synced_at > RESYNC_SECONDS:
            self._last_sync = await self._sync()
            self._synced_at = time.monotonic()
        if self._last_sync is None:
            return None

        pods = self._last_sync.pods
        await self._reports.poll(pods, self._children.token)
        now = time.time()
        events = await self._events.read(pods, now, self._last_sync.deployments)
        observation = replace(self._last_sync, reports=self._reports.last_known_reports(), events=events, time=now)
        status = next_status(observation, self._status, _timestamp())
        if status != self._status:
            await self._write_status(status)

        spec = observation.spec
        if spec and not spec.suspend:
            for notice in await self._memory_controller.run_round(
                self._reports.fresh_from_workers, memory_policy(spec)
            ):
                await self._record_event(notice)
            replicas_changed = await self._autoscale(spec)
            rollout_changed = self._review_rollout(observation, spec)
            if replicas_changed or rollout_changed:
                self._synced_at = -math.inf  # the next pass must sync, to apply the change
                return 0
        is_changing = status.holds("Progressing") or any(map(is_stopping_gateway, pods))
        return PROGRESSING_POLL_SECONDS if is_changing else POLL_SECONDS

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
        pods, governed, _ = await asyncio.gather(
            self._api.list_objects("Pod", owner.namespace, owner.managed_labels),
            self._read_governed_resources(owner.namespace),
            self._children.read(),
        )
        self._pod_rules = replace(self._pod_rules, governed_resources=governed)

        spec, spec_failure = await self._apply_resource(resource, pods)
        await self._children.replace_outdated_groups(pods)
        return Observation(
            owner=owner,
            generation=resource["metadata"]["generation"],
            spec=spec,
            spec_failure=spec_failure,
            deployments=self._children.deployments,
            pods=pods,
            reports=[],
            commits=_commits_by_model(spec, self._rollout_state) if spec else {},
            key_faults=self._target_keys.faults,
        )

    async def _read_governed_resources(self, namespace: str) -> frozenset[str]:
        try:
            limit_ranges = await self._api.list_objects("LimitRange", namespace, {})
            quotas = await self._api.list_objects("ResourceQuota", namespace, {})
        except ApiError as error:
            if error.status != 403:
                raise
            return DEFAULTED_RESOURCES  # an older chart's role does not allow these, so no default is known to be safe
        return governed_resources(limit_ranges, quotas)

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
            state = rollout.choose_version(self._rollout_state, spec, self._images, resource["metadata"]["generation"])
            spec = await self._apply_current_version(state, pods)
        except SpecError as error:
            failure = PodFailure("InvalidSpec", str(error))
        except NotAppliedError as error:
            failure = error.failure
        else:
            return spec, _rollback_failure(self._rollout_state)

        # The pods of the version before go on serving, so they must still be repaired, scaled and suspended.
        if self._rollout_state.current:
            state = rollout.keep_version(self._rollout_state, suspended=resource["spec"].get("suspend") is True)
            with contextlib.suppress(SpecError, NotAppliedError):
                spec = await self._apply_current_version(state, pods)
        return spec, failure

    async def _apply_current_version(self, state: RolloutState, pods: list[KubeObject]) -> Spec:
        """Renders and applies the state's current version, and stores the state in the Secret. Returns its spec."""
        version = state.current
        assert version is not None
        spec = version.parsed_spec().model_copy(update={"suspend": state.suspended})
        self._target_keys = await read_target_keys(self._api, self._children.owner, key_secrets(spec))
        context = RenderContext(
            network_peers=self._network_peers,
            pod_rules=self._pod_rules,
            autoscaled_replicas=self._match_scalers_to(spec),
            rollout_state=state.model_dump_json(exclude_defaults=True),
            epoch=version.epoch,
            required_models=state.required_models,
            commits=state.commits,
            settings_in_use=self._children.settings_in_use(pods),
            target_keys=self._target_keys.keys,
        )
        objects = desired_objects(self._children.owner, spec, version.images, self._children.token, context)
        before = self._rollout_state
        notices = await self._children.converge(objects, was_suspended=before.suspended)
        # The new state is kept only now, so that a spec which the API server refuses never becomes the current version.
        self._children.rollout_state = state
        if version != before.current or before.suspended or self._trial_clock is None:
            self._trial_clock = TrialClock(time.monotonic())
        for notice in notices:
            await self._record_event(notice)
        return spec

    def _match_scalers_to(self, spec: Spec) -> dict[str, int]:
        """Keeps a scaler for each group of pods that the operator scales, and returns their counts within bounds.

        A new scaler starts from the count that the Deployment has, so that restarting the operator resizes nothing.
        """
        live_replicas = {
            role_of(deployment): deployment["spec"]["replicas"] // nodes_of(deployment)
            for deployment in self._children.deployments
        }
        scalers = {}
        replicas = {}
        for role, group in spec.pod_groups.items():
            if group.autoscaling and not group.autoscaling.external and not spec.suspend:
                scalers[role] = self._scalers.get(role) or Scaler(live_replicas.get(role, 0))
                replicas[role] = scalers[role].clamp(group.autoscaling)
        self._scalers = scalers
        return replicas

    async def _autoscale(self, spec: Spec) -> bool:
        """Gives each scaler its role's reports. Returns whether any role's count has changed."""
        reports = self._reports
        host_of_stage = placement(spec.roles)
        wanted_roles = {host_of_stage[stage] for stage in reports.wanted}
        changed = False
        for role, group in spec.pod_groups.items():
            scaler = self._scalers.get(role)
            policy = group.autoscaling
            if scaler is None or policy is None:
                continue
            before = scaler.replicas
            if isinstance(policy, GatewayAutoscalingSpec):
                open_requests = [view.open_requests if view else None for view in reports.fresh_from_gateways]
                after = scaler.update_gateway(policy, open_requests, time.monotonic())
            else:
                wanted = role in wanted_roles or any(map(is_fetching, reports.starting_in_role(role)))
                after = scaler.update(policy, reports.fresh_from_role(role), wanted, time.monotonic())
            if after != before:
                changed = True
                await self._record_event(Notice("Scaled", f"Scaled {role} from {before} to {after}."))
        return changed

    def _review_rollout(self, observation: Observation, spec: Spec) -> bool:
        """Pins commits, and accepts or rejects the version on trial. Returns whether the rollout state has changed."""
        before = self._children.rollout_state
        if before is None or self._trial_clock is None:
            return False
        workers = [report for report in observation.reports if isinstance(report, WorkerReport)]
        state = rollout.pin_commits(before, spec, workers)
        trial = rollout.trial_of(state, observation, self._reports.last_known)
        times = self._trial_clock.read(trial.progress(), bool(trial.waits()), time.monotonic())
        state = rollout.review(state, trial, self._status, times)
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
    for name, uri in (named for model in spec.models for named in model.uris.items()):
        source = remote_source(uri)
        if source and source.origin in state.commits:
            commits[name] = state.commits[source.origin]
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
