"""Starts the processes of a deployment, says when they serve, restarts those that die, and ends them all."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from pydantic import BaseModel

from quartet_operator.health import GATEWAY_STATUS_PATH, GatewayView, load_failures, model_statuses
from quartet_operator.local.adapt import gateway_variables, gpu_places, group_variables, worker_variables
from quartet_operator.local.pod import LocalPod, describe_exit
from quartet_operator.memory.controller import MemoryController
from quartet_operator.plan import (
    GATEWAY,
    GATEWAY_MODULE,
    WORKER_MODULE,
    WorkerGroup,
    gateway_settings,
    memory_policy,
)
from quartet_operator.reports import http_url, read_report, send_order
from quartet_operator.spec.resource import Spec
from quartet_operator.spec.status import ModelStatus
from quartet_server.contract.backoff import Backoff
from quartet_server.contract.listening import listen
from quartet_server.contract.report import REPORT_PATH, WorkerReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import (
    API_KEY_FOLDER_VARIABLE,
    API_KEY_VARIABLE,
    REFUSED_EXIT_CODE,
    TOKEN_VARIABLE,
    MemoryPolicy,
)

LOOPBACK = "127.0.0.1"  # even a host whose network is all IPv6 has this
STARTUP_POLL_SECONDS = 0.1
MEMORY_POLL_SECONDS = 2
RESTART_BACKOFF = Backoff(first_seconds=1, longest_seconds=30)
STABLE_SECONDS = 2 * RESTART_BACKOFF.longest_seconds
"""A process that ran for longer than this was not in a crash loop, and is restarted at once."""

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": LOOPBACK, "::": LOOPBACK if socket.has_dualstack_ipv6() else "::1"}


class ServeError(Exception):
    """The deployment cannot be served."""


def _key_folder(spec: Spec) -> str | None:
    """Returns the folder that stands for the key Secret. No field that needs keys is let run without them."""
    folder = os.environ.get(API_KEY_FOLDER_VARIABLE)
    if folder:
        if not Path(folder).is_dir():
            raise ServeError(f"{API_KEY_FOLDER_VARIABLE} names {folder}, which is not a folder.")
        return str(Path(folder).absolute())
    if spec.gateway.field_that_needs_callers:
        remedy = f"Set {API_KEY_FOLDER_VARIABLE} to a folder that has a file of keys for each."
        raise ServeError(f"gateway.{spec.gateway.field_that_needs_callers} needs callers. {remedy}")
    if spec.gateway.api_key_secret and not os.environ.get(API_KEY_VARIABLE, "").strip():
        remedy = f"Put the key in {API_KEY_VARIABLE}, or set {API_KEY_FOLDER_VARIABLE} to a folder of them."
        raise ServeError(f"gateway.apiKeySecret cannot be read without a cluster. {remedy}")
    return None


def serve(spec: Spec, groups: dict[Role, WorkerGroup], host: str, port: int) -> None:
    """Serves until SIGTERM, and then until the open requests have ended. Ctrl-C does not wait for them."""
    key_folder = _key_folder(spec)
    token = os.environ.get(TOKEN_VARIABLE) or secrets.token_urlsafe(32)
    with contextlib.ExitStack() as stack:
        public_listener = stack.enter_context(_listen(host, port))
        settings_folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="quartet-")))

        def new_pod(
            name: str, module: str, settings: BaseModel, variables: dict[str, str], listener: socket.socket
        ) -> LocalPod:
            settings_file = settings_folder / f"{name}.json"
            settings_file.write_text(settings.model_dump_json(), encoding="utf-8")
            return LocalPod(name, module, settings_file, variables | {TOKEN_VARIABLE: token}, listener)

        workers = []
        addresses: dict[Role, list[str]] = {}
        places = gpu_places(groups)
        for role, group in groups.items():
            listeners = [stack.enter_context(_listen(LOOPBACK, 0)) for _ in range(group.pod_count)]
            addresses[role] = [f"{LOOPBACK}:{listener.getsockname()[1]}" for listener in listeners]
            for index, listener in enumerate(listeners):
                variables = worker_variables(spec, group.spec) | places[role, index]
                variables |= group_variables(group, index, addresses[role])
                workers.append(new_pod(f"{role}-{index}", WORKER_MODULE, group.settings, variables, listener))

        # Nothing is autoscaled here, so no role can be at zero.
        settings = gateway_settings(spec, addresses).model_copy(update={"sleepers": [], "api_key_folder": key_folder})
        # The gateways accept from one socket, as they would stand behind one Service.
        gateways = [
            new_pod(f"{GATEWAY}-{index}", GATEWAY_MODULE, settings, gateway_variables(spec), public_listener)
            for index in range(spec.gateway.replicas)
        ]
        bound_host, bound_port = public_listener.getsockname()[:2]
        asyncio.run(_Supervisor(workers, gateways, token, memory_policy(spec)).run(bound_host, bound_port))


def _listen(host: str, port: int) -> socket.socket:
    try:
        return listen(host, port)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]  # the rest only repeats the address
        raise ServeError(f"Cannot listen on {host} port {port}: {reason}. Choose another --port or --host.") from None


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class _Supervisor:
    """Does for local processes what the kubelet and the operator do for pods."""

    def __init__(self, workers: list[LocalPod], gateways: list[LocalPod], token: str, policy: MemoryPolicy) -> None:
        self._policy = policy
        self._workers = workers
        self._gateways = gateways
        self._token = token
        self._serving = False
        self._terminated = asyncio.Event()

    async def run(self, host: str, port: int) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._terminated.set)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._keep_running(pod)) for pod in (*self._workers, *self._gateways)]
                tasks.append(group.create_task(self._announce_when_serving(host, port)))
                tasks.append(group.create_task(self._control_memory()))
                await self._terminated.wait()
                if self._serving:
                    # The gateways stop first, since the requests that they finish still need the workers.
                    await asyncio.gather(*(pod.drain() for pod in self._gateways))
                for task in tasks:
                    task.cancel()
        except* ServeError as errors:
            raise errors.exceptions[0] from None

    async def _keep_running(self, pod: LocalPod) -> None:
        """Restarts the pod whenever it exits. An exit before the deployment first serves ends the whole command."""
        quick_restarts = 0
        while True:
            started = time.monotonic()
            async with pod.running() as process:
                code = await process.wait()
            if self._terminated.is_set():
                return
            if code == REFUSED_EXIT_CODE:
                raise ServeError(f"{pod.name} refused to start, for the reason above.")
            if not self._serving:
                raise ServeError(f"{pod.name} {describe_exit(code)} while starting.")
            if time.monotonic() - started > STABLE_SECONDS:
                quick_restarts = 0
            delay = RESTART_BACKOFF.after(quick_restarts)
            when = f" in {delay:g} s" if delay else ""
            _say(f"{pod.name} {describe_exit(code)}. Restarting it{when}.")
            await asyncio.sleep(delay)
            quick_restarts += 1

    async def _control_memory(self) -> None:
        urls = [http_url(LOOPBACK, pod.port) for pod in self._workers]
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
            controller = MemoryController(lambda url, order: send_order(session, url, order, self._token))
            while True:
                await asyncio.sleep(MEMORY_POLL_SECONDS)
                if not self._serving:
                    continue
                reports = await asyncio.gather(
                    *(read_report(session, url + REPORT_PATH, WorkerReport, self._token) for url in urls)
                )
                reports_by_url = {
                    url: report for url, report in zip(urls, reports, strict=True) if not (report and report.follower)
                }
                for notice in await controller.run_round(reports_by_url, self._policy):
                    _say(notice.message)

    async def _announce_when_serving(self, host: str, port: int) -> None:
        """Waits until every model has loaded or failed, and then prints the address."""
        url = http_url(_LOOPBACK_OF_WILDCARD.get(host, host), port) + GATEWAY_STATUS_PATH
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
            models = None
            while models is None:
                await asyncio.sleep(STARTUP_POLL_SECONDS)
                view = await read_report(session, url, GatewayView, self._token)
                models = _settled_models(view, len(self._workers)) if view else None
        for failure in load_failures(models):
            _say(failure)
        if not any(model.state == "Ready" for model in models):
            raise ServeError("No model could be loaded.")
        self._serving = True
        print(f"Serving on {http_url(host, port)}", flush=True)


def _settled_models(view: GatewayView, worker_count: int) -> list[ModelStatus] | None:
    """The models' statuses, or None until the gateway sees every worker and every first load has ended."""
    reports = [pod.report for pod in view.pods if pod.report]
    states: list[str] = [model.state for report in reports for model in report.models.values()]
    states += [model.state for model in view.models.values()]
    if len(reports) < worker_count or "loading" in states:
        return None
    return model_statuses(view.models, reports, [view])
