"""The NetworkPolicy of a resource's workers."""

from quartet_operator.kube.objects import RenderContext
from quartet_operator.kube.policies import NetworkPeers
from tests.unit.operator.kube.rendering import ALL_ROLES, main_container, render


def test_workers_take_calls_only_from_their_own_pods_and_the_operator():
    policy = render()["NetworkPolicy/demo-workers"]["spec"]
    [rule] = policy["ingress"]
    [selected_roles] = policy["podSelector"]["matchExpressions"]
    assert selected_roles["values"] == list(ALL_ROLES)
    assert [peer["podSelector"]["matchLabels"] for peer in rule["from"]] == [
        {"quartet.dev/deployment": "demo"},
        {"app.kubernetes.io/name": "quartet-operator"},
    ]
    assert ["namespaceSelector" in peer for peer in rule["from"]] == [False, True]


def test_istio_ambient_opens_its_tunnel_to_the_same_callers_and_the_workers_port_to_its_probes():
    [plain] = render()["NetworkPolicy/demo-workers"]["spec"]["ingress"]
    objects = render(context=RenderContext(NetworkPeers(istio_ambient=True)))
    direct, tunnel, probes = objects["NetworkPolicy/demo-workers"]["spec"]["ingress"]
    assert direct == plain
    assert tunnel == {"from": plain["from"], "ports": [{"port": 15008, "protocol": "TCP"}]}
    assert probes["ports"] == plain["ports"]
    assert [source["ipBlock"]["cidr"] for source in probes["from"]] == [
        "169.254.7.127/32",
        "fd16:9254:7127:1337:ffff:ffff:ffff:ffff/128",
    ]


def test_nixls_ports_are_open_to_the_resources_own_workers_and_are_those_that_its_ranks_take():
    objects = render(kvTransport="nixl", **ALL_ROLES)
    policy = objects["NetworkPolicy/demo-workers"]["spec"]
    _, rule = policy["ingress"]
    [ports] = rule["ports"]
    assert rule["from"] == [{"podSelector": policy["podSelector"]}]
    for role in ALL_ROLES:
        variables = {entry["name"]: entry.get("value") for entry in main_container(objects, role)["env"]}
        expected = f"{ports['port']}-{ports['endPort']}" if role in ("prefill", "decode") else None
        assert variables.get("UCX_TCP_PORT_RANGE") == expected
