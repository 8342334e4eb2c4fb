"""An alias moves the requests of one resource over to another, under load."""

from tests.cluster.kubectl import KIND, until
from tests.cluster.resources import OFFLINE_HUB
from tests.cluster.test_stores import secret
from tests.support.deployment import SMOLLM
from tests.unit.operator.specs import alias, resource

KEY = "a-key-of-the-canary"


def test_a_canary_goes_from_a_tenth_to_all_and_no_request_fails_and_no_pod_restarts(namespace, create, toolbox):
    fields = {"device": "cpu", "hub": OFFLINE_HUB, "models": [{"name": "chat", "uri": f"hf://{SMOLLM}"}]}
    namespace.apply(secret("canary-keys", {"stable": KEY, "another": "another-key"}))
    create(resource("canary", **fields, gateway={"apiKeySecret": "canary-keys", "replicas": 2}))
    create(resource("stable", **fields))
    for name in ("canary", "stable"):
        namespace.wait_ready(name)
    pods = namespace.pod_names("stable")

    def send_to_canary(percent, key_secret="canary-keys"):
        remote = {"model": "chat", "deployment": "canary", "keySecret": key_secret, "weight": percent}
        namespace.change("stable", aliases=[alias({"model": "chat", "weight": 100 - percent}, remote, name="chat")])

    def counted(metric, model, **labels):
        return sum(
            sample.value
            for sample in namespace.samples("stable", "gateway")
            if sample.name == f"quartet_gateway_{metric}_total"
            and (labels | {"model": model}).items() <= sample.labels.items()
        )

    def answered(model):
        return counted("alias_requests", model, status="200")

    with toolbox.streams("stable", "Why?", clients=4, max_tokens=4, prompt_cache_key="$RANDOM"):
        send_to_canary(10, key_secret="misspelt")
        assert namespace.wait_degraded("stable", 'The Secret "misspelt" does not exist')["reason"] == "AliasFailed"
        send_to_canary(10)
        until(lambda: answered("canary/chat") >= 3)
        assert answered("chat") > answered("canary/chat")

        send_to_canary(100)

        def only_the_canary_answers():
            before, goal = answered("chat"), answered("canary/chat") + 20
            until(lambda: answered("canary/chat") >= goal)
            return answered("chat") == before

        until(only_the_canary_answers)
        gateway, _ = namespace.find("pods", "canary", "gateway")
        namespace.kubectl("delete", "pod", gateway["metadata"]["name"])

    assert counted("caller_tokens", "canary/chat", kind="completion") == 4 * answered("canary/chat")
    assert namespace.pod_names("stable") == pods
    status = namespace.get(KIND, "stable")["status"]
    assert status["aliases"] == [{"name": "chat", "state": "Ready"}]
    logs = namespace.kubectl("logs", "deployment/stable-gateway").stdout
    assert KEY not in f"{status} {namespace.events('stable')} {logs}"
