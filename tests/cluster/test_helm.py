"""Upgrading, removing and reinstalling the operator."""

import shutil

from tests.cluster.kubectl import KIND, run, until
from tests.cluster.resources import parked
from tests.unit.operator.specs import resource


def test_an_upgrade_brings_a_new_field(release, team, tmp_path):
    older = shutil.copytree(release.chart, tmp_path / "quartet")
    crd = older / "templates/crd.yaml"
    crd.write_text(crd.read_text().replace("gpuResourceName:", "anOlderField:"))

    def accepted():
        newer = resource(gpuResourceName="example.com/gpu")
        return team.apply(newer, options=["--dry-run=server"], check=False).returncode == 0

    release.install(older)
    try:
        until(lambda: not accepted())
    finally:
        release.install()
    until(accepted)


def test_a_misspelt_value_is_refused(release):
    result = run("helm", "template", release.chart, "--set", "images.server=a", check=False)
    assert result.returncode != 0
    assert "server" in result.stderr


def test_without_the_operator_serving_and_deletion_go_on_and_its_return_changes_nothing(
    release, team, assistant, create
):
    def state():
        deployments = {it["metadata"]["name"]: it["spec"] for it in team.find("deployments", assistant)}
        pods = {it["metadata"]["uid"] for it in team.find("pods", assistant)}
        return deployments, pods, team.get("secret", "assistant-worker-token")["data"]["token"]

    doomed = create(parked("doomed"))
    until(lambda: team.find("pods", doomed))
    before = state()
    release.uninstall()
    try:
        team.kubectl("delete", KIND, doomed, "--timeout=120s")
        until(lambda: not team.everything(doomed))
        with team.client(assistant) as client:
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            reply = client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
        # A change that touches no pod, to tell when the new operator has been over the resource.
        team.change(assistant, gateway={"service": {"annotations": {"example.com/seen": "true"}}})
    finally:
        release.install()
    assert until(lambda: team.condition(assistant, "Ready"))["status"] == "True"
    assert team.get("service", assistant)["metadata"]["annotations"] == {"example.com/seen": "true"}
    assert state() == before


def test_helm_test_passes_with_rights_in_one_namespace_alone(release, team):
    def may(verb, kind, namespace):
        account = f"system:serviceaccount:{release.namespace.name}:quartet-operator"
        return (
            run("kubectl", "auth", "can-i", verb, kind, "-n", namespace, "--as", account, check=False).returncode == 0
        )

    release.install(values=f"watchNamespace={team.name}")
    try:
        asked = [("get", "secrets", team.name), ("list", "secrets", team.name), ("get", "secrets", "default")]
        assert [may(*it) for it in asked] == [True, False, False]
        release.test()
    finally:
        release.install()
