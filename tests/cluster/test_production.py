"""One resource, from zero replicas, with keys, metrics and traces. The tests follow on from each other."""

import contextlib
import json
import re
import secrets
import socket
import subprocess
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import yaml

from scripts.demo import drawing
from tests.cluster.kubectl import KIND, until
from tests.cluster.questions import ask, image, spoken_question, text
from tests.cluster.resources import example
from tests.support.deployment import fetch
from tests.support.prompts import image_part, picture
from tests.unit.operator.specs import REPOSITORY

NAME = "on-demand"
KEY = secrets.token_hex()
TRACE_ID = secrets.token_hex(16)
ROLES = ("visual", "audio", "prefill", "decode")
PRINT_STATUSES = """
import urllib.request, urllib.error
for url, body, key in {}:
    request = urllib.request.Request(url, body, {{"Authorization": "Bearer " + key}})
    try:
        print(urllib.request.urlopen(request).status)
    except urllib.error.HTTPError as error:
        print(error.code)
"""


def key_secret(*keys):
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "api-keys"},
        "stringData": {"a": "\n".join(keys)},
    }


@pytest.fixture(scope="module")
def client(namespace, toolbox):
    resource = example("scale-to-zero")
    resource["spec"]["tracing"] = {"endpoint": toolbox.collector_url}
    resource["spec"]["visual"]["maxBatchSize"] = 1  # so that a burst reaches prefill one image at a time
    namespace.apply(key_secret(KEY), resource)
    namespace.wait_ready(NAME)
    with namespace.client(NAME) as client:
        yield client.with_options(api_key=KEY)
    namespace.kubectl("delete", KIND, NAME)


def scrape_job(namespace, proxy_address):
    """Returns a job that reaches the pods through the API server, and labels them as the chart's PodMonitor does."""
    copied_labels = {
        "quartet_deployment": "__meta_kubernetes_pod_label_quartet_dev_deployment",
        "quartet_role": "__meta_kubernetes_pod_label_quartet_dev_role",
        "pod": "__meta_kubernetes_pod_name",
    }
    path = f"/api/v1/namespaces/{namespace.name}/pods/$1:8000/proxy/metrics"
    rules = [{"source_labels": [source], "target_label": label} for label, source in copied_labels.items()]
    rules += [
        {"source_labels": ["quartet_deployment"], "regex": NAME, "action": "keep"},
        {"source_labels": ["pod"], "target_label": "__metrics_path__", "replacement": path},
        {"source_labels": ["pod"], "target_label": "instance"},
        {"target_label": "__address__", "replacement": proxy_address},
        {"target_label": "namespace", "replacement": namespace.name},
    ]
    discovery = {"role": "pod", "api_server": f"http://{proxy_address}", "namespaces": {"names": [namespace.name]}}
    return {
        "job_name": "quartet",
        "scrape_interval": "3s",
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": rules,
    }


@pytest.fixture(scope="module")
def prometheus(namespace, tmp_path_factory):
    """Starts a Prometheus that scrapes the resource's pods, and gives a function that answers a query."""
    folder = tmp_path_factory.mktemp("prometheus")
    with contextlib.ExitStack() as stack:

        def start(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, text=True, **options))
            stack.callback(process.terminate)
            return process

        def answer(query):
            return json.loads(fetch(f"http://{address}/api/v1/query?query={urllib.parse.quote(query)}"))["data"][
                "result"
            ]

        proxy = start("kubectl", "proxy", "--port=0", stdout=subprocess.PIPE)
        proxy_address = re.search(r"[\d.]+:\d+", proxy.stdout.readline())[0]
        (folder / "config.yaml").write_text(yaml.safe_dump({"scrape_configs": [scrape_job(namespace, proxy_address)]}))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        flags = ["--config.file=config.yaml", f"--web.listen-address={address}", "--log.level=warn"]
        start("prometheus", *flags, cwd=folder)
        yield answer


def replicas(namespace):
    return [namespace.get("deployment", f"{NAME}-{role}")["spec"]["replicas"] for role in ROLES]


def statuses(namespace, *calls):
    """Makes each call, a URL with a body and a key, from inside the cluster, and returns the HTTP statuses."""
    return [int(status) for status in namespace.python(f"{NAME}-gateway", PRINT_STATUSES.format(calls)).split()]


def test_without_a_right_key_nothing_is_answered_and_nothing_wakes(namespace, client):
    for key in ("", "wrong"):
        routes = [("/v1/models", None), ("/v1/chat/completions", b"{}"), ("/status", None), ("/admin/profile", b"")]
        assert statuses(namespace, *((f"http://{NAME}{path}", body, key) for path, body in routes)) == [401] * 4
    assert [(model.id, model.state) for model in client.models.list()] == [("chat", "asleep"), ("whisper", "asleep")]
    assert replicas(namespace) == [0, 0, 0, 0]


def test_from_zero_one_request_is_answered_and_wakes_only_the_roles_that_it_needs(namespace, client, prometheus):
    generation = namespace.get(KIND, NAME)["metadata"]["generation"]
    assert ask(client, image(drawing()), text("What is this?")).choices[0].message.content
    assert replicas(namespace) == [1, 0, 1, 1]
    assert namespace.condition(NAME, "Ready")["status"] == "True"
    assert namespace.get(KIND, NAME)["metadata"]["generation"] == generation


def test_one_trace_and_one_id_run_through_all_five_kinds_of_pod(namespace, client, toolbox):
    until(lambda: namespace.get(KIND, NAME)["status"]["readyPods"] == "4/4")
    headers = {"traceparent": f"00-{TRACE_ID}-{'1' * 16}-01", "x-request-id": "the-one"}
    reply = ask(client, image(drawing()), spoken_question(), text("Confidential."), extra_headers=headers)
    assert reply.choices[0].message.content
    until(lambda: toolbox.services_in(TRACE_ID) == {f"quartet-{role}" for role in (*ROLES, "gateway")})
    for role in (*ROLES, "gateway"):
        log = namespace.kubectl("logs", f"deployment/{NAME}-{role}").stdout
        entries = map(json.loads, re.findall("^{.*", log, re.MULTILINE))
        assert {entry["trace_id"] for entry in entries if entry.get("request_id") == "the-one"} == {TRACE_ID}
        assert "Confidential" not in log
        assert KEY not in log


def test_a_worker_refuses_a_caller_without_the_token(namespace, client):
    worker = f"http://{NAME}-decode-pods:8000"
    calls = [(f"{worker}/report", None), (f"{worker}/memory", b"{}"), (f"{worker}/v1/generate", b"")]
    assert statuses(namespace, *((url, body, key) for url, body in calls for key in ("", KEY))) == [401] * 6


def test_a_burst_of_images_scales_visual_alone_up_and_then_down(namespace, client):
    with ThreadPoolExecutor(9) as threads:
        replies = threads.map(lambda seed: ask(client, image_part(picture(seed)), max_tokens=2), range(9))
        until(lambda: replicas(namespace)[0] == 2)
        assert len(list(replies)) == 9
    namespace.change(NAME, visual={"autoscaling": {"scaleDownDelay": "3s"}})
    until(lambda: replicas(namespace) == [0, 1, 1, 1])
    scalings = [event.message for event in namespace.events(NAME) if event.reason == "Scaled"]
    assert [message for message in scalings if message.endswith("to 2.")] == ["Scaled visual from 1 to 2."]


def test_every_query_of_the_dashboard_returns_data(client, prometheus):
    panels = json.loads((REPOSITORY / "charts/quartet/files/dashboard.json").read_text())["panels"]
    for query in (target["expr"] for panel in panels for target in panel["targets"]):
        filled_in = query.replace("$namespace", ".*").replace("$deployment", NAME).replace("$__rate_interval", "10m")
        assert any(series["value"][1] != "NaN" for series in prometheus(filled_in)), query


def test_a_key_is_replaced_without_a_restart(namespace, client):
    [before] = namespace.find("pods", NAME, "gateway")
    namespace.apply(key_secret("the-new-key"))
    # The kubelet refreshes a pod's files when the pod changes, and otherwise only once a minute.
    namespace.kubectl("annotate", "pod", before["metadata"]["name"], "example.com/nudge=1")
    until(lambda: statuses(namespace, (f"http://{NAME}/v1/models", None, "the-new-key")) == [200])
    with pytest.raises(openai.AuthenticationError):
        client.models.list()
    [after] = namespace.find("pods", NAME, "gateway")
    assert after["status"]["containerStatuses"] == before["status"]["containerStatuses"]
