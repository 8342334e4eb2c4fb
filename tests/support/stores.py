"""A real S3 server and a real registry, and the means to put models in them."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import tarfile

import httpx2
import pytest
from obstore.store import S3Store

from tests.support.deployment import eventually

ACCESS_KEY = "the-tests-key-id"
SECRET_KEY = "the-tests-secret-key"
BUCKET = "models"
LOGIN = ("puller", "the-tests-password")
HTPASSWD = "puller:$2b$04$qE/K.bYMEprqlJAkEc7C5ObN.AgCQ2RegZeyvEVVMLdNeIzZinPpy"
IMAGE_TYPE = "application/vnd.oci.image.manifest.v1+json"


@contextlib.contextmanager
def _running(program, arguments_for, host, environment):
    """Runs a server on a free port, and gives its `host:port`."""
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    with socket.create_server((host, 0)) as listener:
        address = f"{host}:{listener.getsockname()[1]}"

    def answers():
        assert process.poll() is None
        with contextlib.suppress(httpx2.TransportError):
            return httpx2.get(f"http://{address}/", trust_env=False).status_code < 500

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, *arguments_for(address)], env=os.environ | environment, **quiet) as process:
        try:
            eventually(answers)
            yield address
        finally:
            process.kill()


class Bucket:
    def __init__(self, address):
        self.endpoint = f"http://{address}"
        keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
        self.store = S3Store(BUCKET, endpoint=self.endpoint, client_options={"allow_http": True}, **keys)

    def upload(self, folder, files):
        for name, data in files.items():
            self.store.put(f"{folder}/{name}", data)


@contextlib.contextmanager
def minio(folder, host="127.0.0.1"):
    (folder / BUCKET).mkdir()
    environment = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY, "HOME": str(folder / ".home")}
    environment |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_CI_CD": "on"}
    with _running("minio", lambda address: ["server", "--address", address, folder], host, environment) as address:
        yield Bucket(address)


def archive(members):
    """Returns a layer in gzip. A member that is a string is a link to it."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname, data = tarfile.SYMTYPE, data, b""
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return gzip.compress(file.getvalue(), 1, mtime=0)


class Registry:
    def __init__(self, address):
        self.address = address
        self.docker_config = json.dumps({"auths": {address: {"username": LOGIN[0], "password": LOGIN[1]}}})
        self._http = httpx2.Client(base_url=f"http://{address}/v2/", auth=LOGIN, trust_env=False, timeout=60)

    def push(self, name, tag, *, files=None, archives=()):
        """Pushes files as ORAS does, or archives as an image's layers. Returns the manifest's digest in hexadecimal."""
        layer_type = "application/vnd.oci.image.layer.v1.tar"
        layers = [self._blob(name, data, f"{layer_type}+gzip") for data in archives]
        for title, data in (files or {}).items():
            layers.append(
                self._blob(name, data, layer_type) | {"annotations": {"org.opencontainers.image.title": title}}
            )
        config = self._blob(name, b"{}", "application/vnd.oci.image.config.v1+json")
        body = json.dumps({"schemaVersion": 2, "mediaType": IMAGE_TYPE, "config": config, "layers": layers}).encode()
        self._http.put(f"{name}/manifests/{tag}", content=body, headers={"Content-Type": IMAGE_TYPE}).raise_for_status()
        return hashlib.sha256(body).hexdigest()

    def _blob(self, name, data, media_type):
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        upload = httpx2.URL(self._http.post(f"{name}/blobs/uploads/").raise_for_status().headers["Location"])
        self._http.put(upload.copy_add_param("digest", digest), content=data).raise_for_status()
        return {"mediaType": media_type, "digest": digest, "size": len(data)}


@contextlib.contextmanager
def docker_registry(folder, host="127.0.0.1"):
    def arguments_for(address):
        (folder / "htpasswd").write_text(HTPASSWD)
        config = {
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
            "http": {"addr": address},
            "auth": {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}},
        }
        (folder / "config.yaml").write_text(json.dumps(config))
        return ["serve", folder / "config.yaml"]

    with _running("docker-registry", arguments_for, host, {}) as address:
        yield Registry(address)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
