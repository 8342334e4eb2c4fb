"""Measures the operator with many ModelDeployments at zero replicas.

It uses the cluster of KUBECONFIG, which should be a throwaway one with the chart installed. The deployments' gateways
are kept from being scheduled, so that one node will do.
"""

import argparse
import json
import re
import subprocess
import time

QUIET_SECONDS = 65
NAMESPACE = "quartet-scale"
KINDS = "modeldeployments|deployments|services|configmaps|secrets|poddisruptionbudgets|networkpolicies|pods"


def kubectl(*arguments: str, stdin: str | None = None) -> str:
    return subprocess.run(["kubectl", *arguments], input=stdin, capture_output=True, text=True, check=True).stdout


def writes() -> int:
    """Counts the API server's writes of the sorts that the operator sends, also those that changed nothing."""
    lines = kubectl("get", "--raw", "/metrics").splitlines()
    wanted = rf'^apiserver_request_total.*resource="({KINDS})".*verb="(APPLY|PATCH|DELETE)"'
    return sum(int(float(line.split()[-1])) for line in lines if re.match(wanted, line))


def settled(count: int) -> bool:
    """Says whether every status reports its unschedulable gateway, which is the last thing to happen here."""
    path = '{.items[*].status.conditions[?(@.type=="Degraded")].reason}'
    reasons = kubectl("-n", NAMESPACE, "get", "modeldeployments", "-o", f"jsonpath={path}")
    return reasons.count("Unschedulable") == count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operator", default="quartet/quartet-operator", help="its Deployment, as NAMESPACE/NAME")
    parser.add_argument("--count", type=int, default=100, help="how many ModelDeployments")
    arguments = parser.parse_args()
    namespace, name = arguments.operator.split("/")
    spec = {
        "models": [{"uri": "hf://org/model"}],
        "decode": {"autoscaling": {"minReplicas": 0, "maxReplicas": 2}},
        "podTemplate": {"spec": {"nodeSelector": {"quartet.dev/no-such-node": "true"}}},
    }
    resource = {"apiVersion": "quartet.dev/v1alpha1", "kind": "ModelDeployment", "spec": spec}
    items = [{**resource, "metadata": {"name": f"model-{number}"}} for number in range(arguments.count)]
    manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    kubectl("create", "namespace", NAMESPACE)
    try:
        start = time.monotonic()
        kubectl("-n", NAMESPACE, "create", "-f", "-", stdin=manifest)
        while not settled(arguments.count):
            time.sleep(2)
        print(f"Settled in {time.monotonic() - start:.0f} s.", flush=True)
        time.sleep(5)
        before = writes()
        time.sleep(QUIET_SECONDS)
        print(f"{writes() - before} writes in the next {QUIET_SECONDS} s.")
        status = kubectl("-n", namespace, "exec", f"deployment/{name}", "--", "cat", "/proc/1/status")
        peak_kib = int(status.partition("VmHWM:")[2].split()[0])
        print(f"The operator's peak was {peak_kib * 1024 / 1e6:.0f} MB.")
    finally:
        kubectl("delete", "namespace", NAMESPACE, "--wait=false")


if __name__ == "__main__":
    main()
