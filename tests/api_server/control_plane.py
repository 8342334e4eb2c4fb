"""etcd, an API server, and the controller that aggregates roles, as processes that listen only on loopback."""

import contextlib
import secrets
import socket
import subprocess

from tests.cluster.kubectl import run, until

LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def control_plane(folder):
    """Runs them with their files and logs in this folder, and writes the administrator's `kubeconfig` there."""
    client_port, peer_port, api_port = _free_ports(3)
    etcd_url = f"http://{LOOPBACK}:{client_port}"
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    kubeconfig = f"--kubeconfig={folder / 'kubeconfig'}"
    for setting in (
        f"set-cluster test --server=https://{LOOPBACK}:{api_port} --certificate-authority={folder}/apiserver.crt",
        f"set-credentials admin --token={token}",
        "set-context test --cluster=test --user=admin",
        "use-context test",
    ):
        run("kubectl", "config", kubeconfig, *setting.split())

    with contextlib.ExitStack() as stack:

        def start(program, *flags):
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            process = stack.enter_context(subprocess.Popen([program, *flags], cwd=folder, stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        start(
            "etcd",
            f"--listen-client-urls={etcd_url}",
            f"--advertise-client-urls={etcd_url}",
            f"--listen-peer-urls=http://{LOOPBACK}:{peer_port}",
            "--unsafe-no-fsync",
        )
        api_server = start(
            "kube-apiserver",
            f"--etcd-servers={etcd_url}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            "--endpoint-reconciler-type=none",  # it would refuse to advertise a loopback address
            f"--secure-port={api_port}",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        )

        def is_ready():
            assert api_server.poll() is None, (folder / "kube-apiserver.log").read_text()
            return run("kubectl", kubeconfig, "get", "--raw", "/readyz", check=False).returncode == 0

        until(is_ready)
        start(
            "kube-controller-manager",
            kubeconfig,
            "--controllers=clusterrole-aggregation,serviceaccount",
            "--leader-elect=false",
            "--secure-port=0",
        )
        yield


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]
