"""An upgrade from the newest release to the working tree, under streaming load.

QUARTET_RELEASED_OPERATOR_IMAGE and QUARTET_RELEASED_SERVER_IMAGE name that release's images. Its chart and its example
come from its folder in tests/release.
"""

import base64
import collections
import contextlib
import json
import subprocess

import pytest

from scripts.demo import drawing
from tests.cluster.helm import CHART, Images, render_chart
from tests.cluster.kubectl import KIND, Namespace, until
from tests.cluster.questions import image, spoken_question
from tests.cluster.resources import example
from tests.cluster.toolbox import Toolbox
from tests.release.comparison import losses
from tests.release.releases import RELEASES

pytestmark = [pytest.mark.long, pytest.mark.timeout(1500)]

RELEASE = RELEASES[-1]
NAME = "assistant"
ROLES = ("gateway", "visual", "audio", "prefill", "decode")
ROLLOUT_SECONDS = 600
CRD = "modeldeployments.quartet.dev"
LIST_CACHE = """
import os, pathlib
for folder in {folders}:
    for file in sorted(pathlib.Path(os.environ["HF_HUB_CACHE"], folder).rglob("*")):
        print(file, file.lstat().st_size, file.lstat().st_mtime)
"""


@pytest.fixture
def released_images():
    return Images.from_environment("QUARTET_RELEASED")


@pytest.fixture
def namespace(released_images, helm_release):
    """Gives a namespace that the released operator serves, in place of the one that the other tests share.

    A cluster has one CRD, so the session's operator is uninstalled for this test, and comes back after it. The released
    one watches only this namespace, so the other tests' resources go on serving, untouched.
    """
    namespace = Namespace("quartet-upgrade")
    namespace.create_restricted()
    namespace.claim_hub_cache("quartet-upgrade-models")
    helm_release.uninstall()
    try:
        helm_release.install(RELEASE.chart, f"watchNamespace={namespace.name}", released_images)
        yield namespace
    finally:
        namespace.kubectl("delete", KIND, NAME, "--ignore-not-found")
        helm_release.install()
        namespace.kubectl("delete", f"namespace/{namespace.name}", "pv/quartet-upgrade-models", "--timeout=180s")


class RequestPaths:
    """Tells which pods served each request, from the request ids in their logs.

    A pod's log goes when the pod does, so each is copied to a file for as long as its pod runs.
    """

    def __init__(self, namespace, folder, released_image):
        self._namespace = namespace
        self._folder = folder
        self._released_image = released_image
        self._followers = []

    def follow_running_pods(self):
        for pod in self._namespace.find("pods", NAME):
            version = "old" if image_of(pod) == self._released_image else "new"
            role = pod["metadata"]["labels"]["quartet.dev/role"]
            log = self._folder / f"{version} {role}.{pod['metadata']['name']}"
            if pod["status"]["phase"] == "Running" and not log.exists():
                command = ["kubectl", "--namespace", self._namespace.name, "logs", "--follow", pod["metadata"]["name"]]
                with log.open("wb") as output:
                    self._followers.append(subprocess.Popen(command, stdout=output))

    def counts(self):
        """Counts the requests that took each path. A path is a set such as {"new gateway", "old decode"}."""
        paths = collections.defaultdict(set)
        for log in self._folder.iterdir():
            for line in log.read_text().splitlines():
                with contextlib.suppress(ValueError):  # a library's own line, or one that is half written
                    entry = json.loads(line)
                    if entry.get("status") == 200 and entry.get("call") != "cardrequest":
                        paths[entry["request_id"]].add(log.stem)
        return collections.Counter(map(frozenset, paths.values()))

    def wait_for_request_through(self, *pods):
        def is_seen():
            self.follow_running_pods()
            return any(path.issuperset(pods) for path in self.counts())

        until(is_seen, ROLLOUT_SECONDS)

    def close(self):
        for follower in self._followers:
            follower.terminate()
            follower.wait()
        for path, count in self.counts().items():
            print(f"{count} requests: {', '.join(sorted(path))}")


def image_of(pod):
    return pod["spec"]["containers"][0]["image"]


def read_secret(namespace, key):
    return base64.b64decode(namespace.get("secret", f"{NAME}-worker-token")["data"][key]).decode()


def wait_until_good(namespace, server_image):
    """Waits until the last good version in the Secret is the one with this image, and returns what the Secret holds."""

    def stored_rollout():
        rollout = json.loads(read_secret(namespace, "rollout"))
        assert "rejection" not in rollout, rollout["rejection"]
        if "good" in rollout and rollout["good"]["images"]["cpu"] == server_image:
            return rollout
        return None

    return until(stored_rollout, ROLLOUT_SECONDS)


def lasting_state(namespace):
    """Returns all that an upgrade must keep."""
    resource = namespace.get(KIND, NAME)
    service = namespace.get("service", NAME)
    claim = namespace.get("pvc", "models")
    folders = [
        f"models--{model['uri'].removeprefix('hf://').replace('/', '--')}" for model in resource["spec"]["models"]
    ]
    return {
        "uid": resource["metadata"]["uid"],
        "generation": resource["metadata"]["generation"],
        "spec": resource["spec"],
        "conditions": {condition["type"]: condition["status"] for condition in resource["status"]["conditions"]},
        "models": {model["name"]: model for model in resource["status"]["models"]},
        "url": resource["status"]["url"],
        "token": read_secret(namespace, "token"),
        "service": {"uid": service["metadata"]["uid"], "spec": service["spec"]},
        "claim": {"uid": claim["metadata"]["uid"], "phase": claim["status"]["phase"]},
        "cache": namespace.python(f"{NAME}-decode", LIST_CACHE.format(folders=folders)),
    }


def has_crd_of(namespace, chart):
    [crd] = [child for child in render_chart(chart) if child["kind"] == "CustomResourceDefinition"]
    return namespace.get("crd", CRD)["spec"]["versions"] == crd["spec"]["versions"]


def test_an_upgrade_from_the_release_fails_no_request_and_changes_no_answer(
    helm_release, released_images, namespace, tmp_path
):
    new_image = helm_release.images.server
    assert new_image != released_images.server
    assert has_crd_of(namespace, RELEASE.chart)
    namespace.apply(example(NAME, RELEASE.examples))
    toolbox = Toolbox(namespace, released_images.server)
    namespace.wait_ready(NAME)
    old_rollout = wait_until_good(namespace, released_images.server)
    old_state = lasting_state(namespace)
    assert "model.safetensors" in old_state["cache"]
    assert sorted(old_state["conditions"]) == RELEASE.read("source")["condition types"]

    with (
        contextlib.closing(RequestPaths(namespace, tmp_path, released_images.server)) as paths,
        # Without the caches, each of these requests passes through all five kinds of pod.
        toolbox.streams(NAME, [image(drawing()), spoken_question()], 1, disable_prompt_cache=True) as media_answers,
        toolbox.streams(NAME, "Tell a story.", 1) as text_answers,
    ):
        paths.wait_for_request_through(*(f"old {role}" for role in ROLES))

        # Left alone, the roles may all change within a moment. Prefill is held back because it is in the middle of a
        # request's path: embeddings then go from a new pod to an old one, and KV from an old pod to a new one.
        # Once WIRE_VERSION is above the release's, the gateway must keep the two apart, and this wait must change.
        namespace.kubectl("rollout", "pause", f"deployment/{NAME}-prefill")
        helm_release.upgrade()
        paths.wait_for_request_through("new gateway", "new visual", "new audio", "old prefill", "new decode")
        namespace.kubectl("rollout", "resume", f"deployment/{NAME}-prefill")

        paths.wait_for_request_through(*(f"new {role}" for role in ROLES))
        new_rollout = wait_until_good(namespace, new_image)
        until(lambda: [image_of(pod) for pod in namespace.find("pods", NAME)] == [new_image] * len(ROLES))
        answered = len(media_answers)
        until(lambda: len(media_answers) >= answered + 5, ROLLOUT_SECONDS)
    print(f"{len(media_answers)} times {media_answers[0]!r}\n{len(text_answers)} times {text_answers[0]!r}")

    assert has_crd_of(namespace, CHART)
    assert losses(old_state, lasting_state(namespace)) == []
    assert new_rollout["good"]["spec"] == old_rollout["good"]["spec"]
    assert new_rollout["good_models"] == old_rollout["good_models"]
    assert new_rollout["commits"] == old_rollout["commits"]
    restarts = [pod["status"]["containerStatuses"][0]["restartCount"] for pod in namespace.find("pods", NAME)]
    assert restarts == [0] * len(ROLES)
    assert [event for event in namespace.events(NAME) if event.type == "Warning"] == []
