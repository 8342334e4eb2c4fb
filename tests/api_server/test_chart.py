"""The rights that the chart gives, the values for particular clusters, and its pods under a LimitRange."""

import re
import shlex

import pytest

from quartet_operator.kube.default_requests import governed_resources
from quartet_operator.kube.objects import RenderContext
from quartet_operator.kube.pods import PodRules
from tests.cluster.helm import CHART, render_chart
from tests.cluster.kubectl import OPERATOR_NAMESPACE, Namespace, run, until
from tests.unit.operator.kube.rendering import pod_template, render
from tests.unit.operator.specs import REPOSITORY, resource

OPENSHIFT = ["--api-versions", "security.openshift.io/v1"]
WITHOUT_NEWER_VALUES = ["--set", "pods=null,rbac=null,networkPolicy.istioAmbient=null"]
"""What `helm upgrade --reuse-values` gives the templates, from a release that lacked these."""


@pytest.mark.parametrize(("role", "may_write"), [("view", False), ("edit", True), ("admin", True)])
def test_the_clusters_own_roles_cover_the_resource(namespace, role, may_write):
    def succeeds(*arguments):
        return namespace.kubectl(*arguments, "--as", role, check=False).returncode == 0

    namespace.apply(resource(role))
    namespace.kubectl("create", "rolebinding", role, "--clusterrole", role, "--user", role)
    until(lambda: succeeds("get", "modeldeployments"))
    patch = ("patch", "modeldeployment", role, "--type=merge", "--patch")
    assert not succeeds("get", "modeldeployments", "--all-namespaces")
    assert not succeeds(*patch, '{"status": {"url": "http://elsewhere"}}', "--subresource=status")
    assert succeeds(*patch, '{"spec": {"suspend": true}}') == may_write
    assert succeeds("delete", "modeldeployment", role) == may_write


@pytest.mark.parametrize(
    ("options", "count"),
    [
        (WITHOUT_NEWER_VALUES, 2),
        (["--set", "rbac.aggregateRoles=false"], 0),
        (["--set", "watchNamespace=team"], 2),
        (["--set", "watchNamespace=team,crd.install=false"], 0),
        (["--set", "watchNamespace=team,crd.install=false,rbac.aggregateRoles=true"], 2),
    ],
)
def test_a_release_for_one_namespace_alone_makes_no_cluster_role_unless_asked_to(options, count):
    roles = [child["metadata"]["name"] for child in render_chart(CHART, *options) if child["kind"] == "ClusterRole"]
    assert len(set(roles) - {"quartet-operator"}) == count


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ([], set()),
        (OPENSHIFT, {"--no-fs-group"}),
        ([*OPENSHIFT, *WITHOUT_NEWER_VALUES], {"--no-fs-group"}),
        ([*OPENSHIFT, "--set", "pods.fsGroup=true"], set()),
        (["--set", "pods.fsGroup=false,networkPolicy.istioAmbient=true"], {"--no-fs-group", "--istio-ambient"}),
    ],
)
def test_the_operator_is_told_what_kind_of_cluster_it_is_on(options, flags):
    children = render_chart(CHART, *options)
    [operator] = [child["spec"]["template"]["spec"] for child in children if child["kind"] == "Deployment"]
    assert {flag for flag in operator["containers"][0]["args"] if "=" not in flag} == flags
    pods = [operator, *(child["spec"] for child in children if child["kind"] == "Pod")]
    assert not re.search("runAsUser|runAsGroup|fsGroup", str(pods))


def test_each_upgrade_command_of_the_manual_works_on_its_installation(namespace):
    def commands(verb):
        pages = "".join(page.read_text() for page in (REPOSITORY / "docs").glob("*.md")).replace("\\\n", "")
        return [shlex.split(line) for line in re.findall(rf"^helm {verb} [^&#\n]*", pages, re.MULTILINE)]

    def namespace_of(command):
        return command[command.index("--namespace") + 1] if "--namespace" in command else "default"

    assert {namespace_of(command) for command in commands("install") + commands("upgrade")} == {"quartet"}
    assert commands("upgrade")
    replacements = {"charts/quartet": CHART}
    for command in commands("upgrade"):
        command[command.index("--namespace") + 1] = OPERATOR_NAMESPACE.name
        # The Prometheus Operator's kinds are not on this control plane.
        without_monitors = ["--set", "monitoring.podMonitor=false,monitoring.alertRules=false"]
        run(*(replacements.get(word, word) for word in command), *without_monitors)


def test_pods_are_admitted_under_a_limit_range_that_the_default_requests_would_break(namespace):
    limited = Namespace("limited")
    limited.create_restricted()
    limits = [{"type": "Container", "min": {"cpu": "100m"}, "default": {"memory": "256Mi"}}]
    limited.apply({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "all"}, "spec": {"limits": limits}})
    until(lambda: limited.get("serviceaccount", "default"))

    def create_pod(rules):
        template = pod_template(render(device="cpu", context=RenderContext(pod_rules=rules)))
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "worker"}, "spec": template["spec"]}
        options = ["--dry-run=server", "-o", "jsonpath={.spec.containers[0].resources.requests}"]
        return limited.apply(pod, options=options, check=False)

    until(lambda: "must be less than or equal to memory limit" in create_pod(PodRules()).stderr)
    admitted = create_pod(PodRules(governed_resources=governed_resources([limited.get("limitrange", "all")], [])))
    assert admitted.stdout == '{"cpu":"100m","ephemeral-storage":"2Gi","memory":"256Mi"}'
