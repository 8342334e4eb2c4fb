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
from quartet_operator.local.adapt import worker_variables
from quartet_operator.local.pod import LocalPod, describe_exit
from quartet_operator.memory.controller import Steward
from quartet_operator.plan import (
    GATEWAY,
    GATEWAY_MODULE,
    WORKER_MODULE,
    WorkerGroup,
    gateway_settings,
    memory_policy,
    tracing_variables,
)
from quartet_operator.reports import http_url, read_report, send_order
from quartet_operator.spec.resource import Spec
from quartet_operator.spec.status import ModelStatus
from quartet_server.contract.report import REPORT_PATH, WorkerReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import API_KEY_VARIABLE, REFUSED_EXIT_CODE, TOKEN_VARIABLE, MemoryPolicy

LOOPBACK = "127.0.0.1"
PROBE_SECONDS = 0.1
REPORT_SECONDS = 2
MAX_RESTART_DELAY_SECONDS = 30


class ServeError(Exception):
    """The deployment cannot be served."""


def serve(spec: Spec, groups: dict[Role, WorkerGroup], host: str, port: int) -> None:
    """Returns after SIGTERM, once open requests have ended. Ctrl-C does not wait for them."""
    if spec.gateway.api_key_secret and not os.environ.get(API_KEY_VARIABLE, "").strip():
        raise ServeError(f"gateway.apiKeySecret cannot be read without a cluster. Put the key in {API_KEY_VARIABLE}.")
    token = os.environ.get(TOKEN_VARIABLE) or secrets.token_urlsafe(32)
    with contextlib.ExitStack() as stack:
        front = stack.enter_context(_listen(host, port))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="quartet-")))

        def pod(name: str, module: str, settings: BaseModel, variables: dict[str, str], on: socket.socket) -> LocalPod:
            (path := folder / f"{name}.json").write_text(settings.model_dump_json(), encoding="utf-8")
            return LocalPod(name, module, path, variables | {TOKEN_VARIABLE: token}, on)

        workers = {
            role: [
                pod(
                    f"{role}-{index}",
                    WORKER_MODULE,
                    group.settings,
                    worker_variables(spec, group.pods),
                    stack.enter_context(_listen(LOOPBACK, 0)),
                )
                for index in range(group.pods.replicas)
            ]
            for role, group in groups.items()
        }
        addresses = {role: [f"{LOOPBACK}:{it.listener.getsockname()[1]}" for it in workers[role]] for role in workers}
        settings = gateway_settings(spec, addresses).model_copy(update={"sleepers": []})
        # Gateways accept from one socket, as they would stand behind one Service.
        gateways = [
            pod(f"{GATEWAY}-{i}", GATEWAY_MODULE, settings, tracing_variables(spec), front)
            for i in range(spec.gateway.replicas)
        ]
        supervisor = _Supervisor([it for pods in workers.values() for it in pods], gateways, token, memory_policy(spec))
        asyncio.run(supervisor.run(*front.getsockname()[:2]))


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=socket.SOMAXCONN
        )
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise ServeError(f"Cannot listen on {host} port {port}: {reason}. Choose another --port or --host.") from None


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class _Supervisor:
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
                tasks.append(group.create_task(self._announce(host, port)))
                tasks.append(group.create_task(self._tend_memory()))
                await self._terminated.wait()
                if self._serving:
                    # Gateways first: the requests that they finish still need the workers.
                    await asyncio.gather(*(pod.drain() for pod in self._gateways))
                for task in tasks:
                    task.cancel()
        except* ServeError as errors:
            raise errors.exceptions[0] from None

    async def _keep_running(self, pod: LocalPod) -> None:
        delay = 0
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
            if time.monotonic() - started > 2 * MAX_RESTART_DELAY_SECONDS:
                delay = 0
            _say(f"{pod.name} {describe_exit(code)}. Restarting it{f' in {delay} s' if delay else ''}.")
            await asyncio.sleep(delay)
            delay = min(max(2 * delay, 1), MAX_RESTART_DELAY_SECONDS)

    async def _tend_memory(self) -> None:
        urls = [http_url(*pod.listener.getsockname()[:2]) for pod in self._workers]
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
            steward = Steward(lambda url, order: send_order(session, url, order, self._token))
            while True:
                await asyncio.sleep(REPORT_SECONDS)
                if self._serving:
                    reading = (read_report(session, url + REPORT_PATH, WorkerReport, self._token) for url in urls)
                    reports = dict(zip(urls, await asyncio.gather(*reading), strict=True))
                    for notice in await steward.tend(reports, self._policy):
                        _say(notice.message)

    async def _announce(self, host: str, port: int) -> None:
        url = http_url({"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host), port) + GATEWAY_STATUS_PATH
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
            models = None
            while models is None:
                await asyncio.sleep(PROBE_SECONDS)
                view = await read_report(session, url, GatewayView, self._token)
                models = _settled_models(view, len(self._workers)) if view else None
        for failure in load_failures(models):
            _say(failure)
        if not any(model.state == "Ready" for model in models):
            raise ServeError("No model could be loaded.")
        self._serving = True
        print(f"Serving on {http_url(host, port)}", flush=True)


def _settled_models(view: GatewayView, workers: int) -> list[ModelStatus] | None:
    """None until the gateway sees every worker, and every first load has ended."""
    reports = [pod.report for pod in view.pods if pod.report]
    states = [model.state for holder in reports for model in holder.models.values()]
    if len(reports) < workers or "loading" in (*states, *(model.state for model in view.models.values())):
        return None
    return model_statuses(view.models, reports, [view])
