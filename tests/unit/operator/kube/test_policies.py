"""The NetworkPolicy of a resource's workers."""

from tests.unit.operator.kube.rendering import ALL_ROLES, render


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
