"""Weights from a real S3 server and a real registry, which the test starts where pods can reach them."""

import os
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.cluster.kubectl import KIND, until
from tests.support import stores
from tests.support.deployment import SMOLLM
from tests.unit.operator.specs import resource

HOST = os.environ.get("QUARTET_TEST_HOST")

pytestmark = pytest.mark.skipif(not HOST, reason="QUARTET_TEST_HOST names no address at which pods reach this machine")


def secret(name, data, secret_type="Opaque"):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "type": secret_type, "stringData": data}


def test_pods_serve_from_both_stores_with_the_keys_in_secrets_and_pin_their_versions(
    namespace, create, tmp_path_factory
):
    folder = Path(hf_hub_download(SMOLLM, "config.json", local_files_only=True)).parent
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    with (
        stores.minio(tmp_path_factory.mktemp("minio"), HOST) as bucket,
        stores.docker_registry(tmp_path_factory.mktemp("registry"), HOST) as registry,
    ):
        bucket.upload("chat/v1", files)
        digest = registry.push("chat", "v1", files=files)
        namespace.apply(
            secret(
                "s3-keys", {"AWS_ACCESS_KEY_ID": stores.ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": f"{stores.SECRET_KEY}\n"}
            ),
            secret("registry", {".dockerconfigjson": registry.docker_config}, "kubernetes.io/dockerconfigjson"),
        )
        storage = {
            "s3": {"endpoint": bucket.endpoint, "secret": "s3-keys"},
            "oci": {"pullSecret": "registry", "plainHttp": [registry.address]},
        }
        models = [
            {"name": "s3", "uri": "s3://models/chat/v1"},
            {"name": "oci", "uri": f"oci://{registry.address}/chat:v1"},
        ]
        name = create(resource("stores", device="cpu", models=models, storage=storage))
        namespace.wait_ready(name)
        with namespace.client(name) as client:
            for model in ("s3", "oci"):
                messages = [{"role": "user", "content": "What is the capital of France?"}]
                reply = client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=7)
                assert reply.choices[0].message.content == "The capital of France is Paris."

        def commits():
            return {model["name"]: model.get("commit") for model in namespace.get(KIND, name)["status"]["models"]}

        until(lambda: all(commits().values()))
        assert commits()["oci"] == digest
