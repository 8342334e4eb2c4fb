"""Many ModelDeployments at zero replicas, on the throwaway cluster of KUBECONFIG, where the chart is installed.

Their gateways are kept from being scheduled, so that one node will do.
"""

import argparse
import json
import re
import subprocess
import time

QUIET_SECONDS, NAMESPACE = 65, "quartet-scale"
KINDS = "modeldeployments|deployments|services|configmaps|secrets|poddisruptionbudgets|networkpolicies|pods"


def kubectl(*arguments: str, given: str | None = None) -> str:
    return subprocess.run(["kubectl", *arguments], input=given, capture_output=True, text=True, check=True).stdout


def writes() -> int:
    """All that the API server has had, of the sorts that the operator sends. Those that changed nothing count too."""
    lines = kubectl("get", "--raw", "/metrics").splitlines()
    wanted = rf'^apiserver_request_total.*resource="({KINDS})".*verb="(APPLY|PATCH|DELETE)"'
    return sum(int(float(line.split()[-1])) for line in lines if re.match(wanted, line))


def settled(count: int) -> bool:
    """The status names the last thing that happens to a resource here."""
    reasons = '{.items[*].status.conditions[?(@.type=="Degraded")].reason}'
    return (
        kubectl("-n", NAMESPACE, "get", "modeldeployments", "-o", f"jsonpath={reasons}").count("Unschedulable") == count
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operator", default="quartet/quartet-operator", help="its Deployment, as NAMESPACE/NAME")
    parser.add_argument("--count", type=int, default=100, help="how many ModelDeployments")
    options = parser.parse_args()
    namespace, name = options.operator.split("/")
    spec = {
        "models": [{"uri": "hf://org/model"}],
        "decode": {"autoscaling": {"minReplicas": 0, "maxReplicas": 2}},
        "podTemplate": {"spec": {"nodeSelector": {"quartet.dev/no-such-node": "true"}}},
    }
    head = {"apiVersion": "quartet.dev/v1alpha1", "kind": "ModelDeployment", "spec": spec}
    items = [{**head, "metadata": {"name": f"model-{number}"}} for number in range(options.count)]
    kubectl("create", "namespace", NAMESPACE)
    try:
        start = time.monotonic()
        kubectl(
            "-n", NAMESPACE, "create", "-f", "-", given=json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        )
        while not settled(options.count):
            time.sleep(2)
        print(f"Settled in {time.monotonic() - start:.0f} s.", flush=True)
        time.sleep(5)
        before = writes()
        time.sleep(QUIET_SECONDS)
        print(f"{writes() - before} writes in the next {QUIET_SECONDS} s.")
        status = kubectl("-n", namespace, "exec", f"deployment/{name}", "--", "cat", "/proc/1/status")
        print(f"The operator's peak was {int(status.partition('VmHWM:')[2].split()[0]) * 1024 / 1e6:.0f} MB.")
    finally:
        kubectl("delete", "namespace", NAMESPACE, "--wait=false")


if __name__ == "__main__":
    main()
