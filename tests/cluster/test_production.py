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
from tests.cluster.test_answers import ask, image, spoken_question
from tests.support.deployment import fetch
from tests.support.prompts import image_part, picture
from tests.unit.operator.specs import REPOSITORY

NAME, KEY, TRACE = "on-demand", secrets.token_hex(), secrets.token_hex(16)
ROLES = ("visual", "audio", "prefill", "decode")
STATUSES = """
import urllib.request, urllib.error
for url, body, key in {}:
    try: print(urllib.request.urlopen(urllib.request.Request(url, body, {{"Authorization": "Bearer " + key}})).status)
    except urllib.error.HTTPError as error: print(error.code)
"""


def keys(*values):
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "api-keys"},
        "stringData": {"a": "\n".join(values)},
    }


@pytest.fixture(scope="module")
def client(team, toolbox):
    resource = yaml.safe_load((REPOSITORY / "examples/scale-to-zero.yaml").read_text())
    resource["spec"] |= {"hub": {"cacheClaim": "models", "offline": True}, "tracing": {"endpoint": toolbox.collector}}
    resource["spec"]["visual"]["maxBatchSize"] = 1  # so that a burst reaches prefill one image at a time
    team.apply(keys(KEY), resource)
    team.wait_ready(NAME)
    with team.client(NAME) as client:
        yield client.with_options(api_key=KEY)
    team.kubectl("delete", KIND, NAME)


@pytest.fixture(scope="module")
def prometheus(team, tmp_path_factory):
    """It reaches the pods through the API server, and labels them as the chart's PodMonitor does."""
    folder = tmp_path_factory.mktemp("prometheus")
    with contextlib.ExitStack() as stack:

        def start(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, text=True, **options))
            stack.callback(process.terminate)
            return process

        proxy = re.search(
            r"[\d.]+:\d+", start("kubectl", "proxy", "--port=0", stdout=subprocess.PIPE).stdout.readline()
        )[0]
        meta = "__meta_kubernetes_pod_"
        copied = {
            "quartet_deployment": "label_quartet_dev_deployment",
            "quartet_role": "label_quartet_dev_role",
            "pod": "name",
        }
        path = f"/api/v1/namespaces/{team.name}/pods/$1:8000/proxy/metrics"
        rules = [{"source_labels": [meta + source], "target_label": label} for label, source in copied.items()]
        rules += [
            {"source_labels": ["quartet_deployment"], "regex": NAME, "action": "keep"},
            {"source_labels": ["pod"], "target_label": "__metrics_path__", "replacement": path},
            {"source_labels": ["pod"], "target_label": "instance"},
            {"target_label": "__address__", "replacement": proxy},
            {"target_label": "namespace", "replacement": team.name},
        ]
        discovery = {"role": "pod", "api_server": f"http://{proxy}", "namespaces": {"names": [team.name]}}
        job = {
            "job_name": "quartet",
            "scrape_interval": "3s",
            "kubernetes_sd_configs": [discovery],
            "relabel_configs": rules,
        }
        (folder / "config.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        start(
            "prometheus", "--config.file=config.yaml", f"--web.listen-address={address}", "--log.level=warn", cwd=folder
        )
        yield lambda query: json.loads(fetch(f"http://{address}/api/v1/query?query={urllib.parse.quote(query)}"))[
            "data"
        ]["result"]


def replicas(team):
    return [team.get("deployment", f"{NAME}-{role}")["spec"]["replicas"] for role in ROLES]


def statuses(team, *calls):
    return [int(it) for it in team.python(f"{NAME}-gateway", STATUSES.format(calls)).split()]


def test_without_a_right_key_nothing_is_answered_and_nothing_wakes(team, client):
    for key in ("", "wrong"):
        routes = [("/v1/models", None), ("/v1/chat/completions", b"{}"), ("/status", None), ("/admin/profile", b"")]
        assert statuses(team, *((f"http://{NAME}{path}", body, key) for path, body in routes)) == [401] * 4
    assert [(it.id, it.state) for it in client.models.list()] == [("chat", "asleep"), ("whisper", "asleep")]
    assert replicas(team) == [0, 0, 0, 0]


def test_from_zero_one_request_is_answered_and_wakes_only_the_roles_that_it_needs(team, client, prometheus):
    generation = team.get(KIND, NAME)["metadata"]["generation"]
    assert ask(client, image(drawing()), {"type": "text", "text": "What is this?"}).choices[0].message.content
    assert replicas(team) == [1, 0, 1, 1]
    assert team.condition(NAME, "Ready")["status"] == "True"
    assert team.get(KIND, NAME)["metadata"]["generation"] == generation


def test_one_trace_and_one_id_run_through_all_five_kinds_of_pod(team, client, toolbox):
    until(lambda: team.get(KIND, NAME)["status"]["readyPods"] == "4/4")
    headers = {"traceparent": f"00-{TRACE}-{'1' * 16}-01", "x-request-id": "the-one"}
    reply = ask(
        client, image(drawing()), spoken_question(), {"type": "text", "text": "Confidential."}, extra_headers=headers
    )
    assert reply.choices[0].message.content
    until(lambda: toolbox.services_in(TRACE) == {f"quartet-{role}" for role in (*ROLES, "gateway")})
    for role in (*ROLES, "gateway"):
        log = team.kubectl("logs", f"deployment/{NAME}-{role}").stdout
        assert {
            it["trace_id"]
            for it in map(json.loads, re.findall("^{.*", log, re.MULTILINE))
            if it.get("request_id") == "the-one"
        } == {TRACE}
        assert "Confidential" not in log and KEY not in log


def test_a_worker_refuses_a_caller_without_the_token(team, client):
    worker = f"http://{NAME}-decode-pods:8000"
    calls = [(f"{worker}/report", None), (f"{worker}/memory", b"{}"), (f"{worker}/v1/generate", b"")]
    assert statuses(team, *((url, body, key) for url, body in calls for key in ("", KEY))) == [401] * 6


def test_a_burst_of_images_scales_visual_alone_up_and_then_down(team, client):
    with ThreadPoolExecutor(9) as threads:
        replies = threads.map(lambda n: ask(client, image_part(picture(n)), max_tokens=2), range(9))
        until(lambda: replicas(team)[0] == 2)
        assert len(list(replies)) == 9
    team.change(NAME, visual={"autoscaling": {"scaleDownDelay": "3s"}})
    until(lambda: replicas(team) == [0, 1, 1, 1])
    raised = [text for _, reason, text in team.events(NAME) if reason == "Scaled" and text.endswith("to 2.")]
    assert raised == ["Scaled visual from 1 to 2."]


def test_every_query_of_the_dashboard_returns_data(client, prometheus):
    panels = json.loads((REPOSITORY / "charts/quartet/files/dashboard.json").read_text())["panels"]
    for query in (target["expr"] for panel in panels for target in panel["targets"]):
        found = prometheus(
            query.replace("$namespace", ".*").replace("$deployment", NAME).replace("$__rate_interval", "10m")
        )
        assert any(it["value"][1] != "NaN" for it in found), query


def test_a_key_is_replaced_without_a_restart(team, client):
    [before] = team.find("pods", NAME, "gateway")
    team.apply(keys("the-new-key"))
    team.kubectl("annotate", "pod", before["metadata"]["name"], "example.com/nudge=1")  # or the kubelet takes a minute
    until(lambda: statuses(team, (f"http://{NAME}/v1/models", None, "the-new-key")) == [200])
    with pytest.raises(openai.AuthenticationError):
        client.models.list()
    [after] = team.find("pods", NAME, "gateway")
    assert after["status"]["containerStatuses"] == before["status"]["containerStatuses"]
