"""Upgrading, removing and reinstalling the operator."""

import shutil

from tests.cluster.helm import CHART
from tests.cluster.kubectl import KIND, run, until
from tests.cluster.resources import unschedulable
from tests.unit.operator.specs import resource


def test_an_upgrade_brings_a_new_field(helm_release, namespace, tmp_path):
    older_chart = shutil.copytree(CHART, tmp_path / "quartet")
    crd = older_chart / "templates/crd.yaml"
    crd.write_text(crd.read_text().replace("gpuResourceName:", "anOlderField:"))

    def is_new_field_accepted():
        newer = resource(gpuResourceName="example.com/gpu")
        return namespace.apply(newer, options=["--dry-run=server"], check=False).returncode == 0

    helm_release.install(older_chart)
    try:
        until(lambda: not is_new_field_accepted())
    finally:
        helm_release.install()
    until(is_new_field_accepted)


def test_a_misspelt_value_is_refused():
    result = run("helm", "template", CHART, "--set", "images.server=a", check=False)
    assert result.returncode != 0
    assert "server" in result.stderr


def test_without_the_operator_serving_and_deletion_go_on_and_its_return_changes_nothing(
    helm_release, namespace, assistant, create
):
    def state():
        return {
            "deployments": {
                child["metadata"]["name"]: child["spec"] for child in namespace.find("deployments", assistant)
            },
            "pods": {pod["metadata"]["uid"] for pod in namespace.find("pods", assistant)},
            "token": namespace.get("secret", "assistant-worker-token")["data"]["token"],
        }

    doomed = create(unschedulable("doomed"))
    until(lambda: namespace.find("pods", doomed))
    before = state()
    helm_release.uninstall()
    try:
        namespace.kubectl("delete", KIND, doomed, "--timeout=120s")
        until(lambda: not namespace.descendants(doomed))
        with namespace.client(assistant) as client:
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            reply = client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
        # A change that touches no pod, to tell when the new operator has been over the resource.
        namespace.change(assistant, gateway={"service": {"annotations": {"example.com/seen": "true"}}})
    finally:
        helm_release.install()
    assert until(lambda: namespace.condition(assistant, "Ready"))["status"] == "True"
    assert namespace.get("service", assistant)["metadata"]["annotations"] == {"example.com/seen": "true"}
    assert state() == before


def test_helm_test_passes_with_rights_in_one_namespace_alone(helm_release, namespace):
    def operator_may(verb, kind, namespace_name):
        account = f"system:serviceaccount:{helm_release.namespace.name}:quartet-operator"
        answer = run("kubectl", "auth", "can-i", verb, kind, "-n", namespace_name, "--as", account, check=False)
        return answer.returncode == 0

    helm_release.install(values=f"watchNamespace={namespace.name}")
    try:
        assert operator_may("get", "secrets", namespace.name)
        assert not operator_may("list", "secrets", namespace.name)
        assert not operator_may("get", "secrets", "default")
        helm_release.test()
    finally:
        helm_release.install()
