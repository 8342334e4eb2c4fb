"""Models from a real S3 server and a real registry. They need `minio` and `docker-registry` on PATH."""

import asyncio

import httpx2
import pytest

from quartet_operator.sources import remote_source
from quartet_server.contract.backoff import Backoff
from quartet_server.storage.download import Download
from quartet_server.storage.errors import SourceError
from quartet_server.storage.file_client import Hub
from quartet_server.storage.oci_auth import RegistryAuth
from tests.support import stores
from tests.support.chat import check
from tests.support.deployment import serve
from tests.support.stores import archive, files_in
from tests.unit.storage.test_download import DECODER, FILES, TOWER, shard

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with stores.minio(tmp_path_factory.mktemp("minio")) as bucket:
        yield bucket


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with stores.docker_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture(autouse=True)
def keys(bucket, registry, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(registry.docker_config)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", stores.ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", stores.SECRET_KEY)


def pull(uri, cache, commit=None, prefix="", meanwhile=lambda: None):
    """Downloads as a pod does that runs the tensors under `prefix`. Returns the files and the commit."""
    source = remote_source(uri)
    progress = []
    hub = Hub(cache=cache, offline=False, backoff=Backoff(0.001, 0.001))
    download = Download(source.model_copy(update={"revision": commit or source.revision}), hub, progress.append)

    async def run():
        folder = await download.fetch_small_files()
        meanwhile()
        await download.fetch_weights({str(folder): [prefix]})
        await download.finish()
        return folder

    files = files_in(asyncio.run(run()))
    assert progress[-1].share == 1
    return files, download.commit


def test_a_bucket_gives_one_folder_with_its_subfolders_and_a_role_only_its_shards(bucket, tmp_path):
    files = FILES | {"1_Pooling/config.json": b"[]", "a +%2F é.txt": b"odd"}
    bucket.upload("my models/m", files)
    bucket.upload("my models/m-hf", {"other.json": b"{}"})
    assert pull("s3://models/my models/m", tmp_path / "all")[0] == files
    assert files.keys() - pull("s3://models/my models/m/", tmp_path / "some", prefix="decoder")[0].keys() == {TOWER}


def test_pods_never_mix_two_versions_of_a_buckets_folder(bucket, tmp_path):
    bucket.upload("moving", FILES)
    _, commit = pull("s3://models/moving", tmp_path / "first")
    bucket.upload("moving", {"README.md": b"These change no version.", "logs/train.txt": b"0.1"})
    assert pull("s3://models/moving", tmp_path / "second", commit) == (FILES, commit)

    changed = {DECODER: shard("decoder", 3)}
    with pytest.raises(SourceError, match="objects have changed"):
        pull("s3://models/moving", tmp_path / "third", commit, meanwhile=lambda: bucket.upload("moving", changed))
    with pytest.raises(SourceError, match="new @label"):
        pull("s3://models/moving", tmp_path / "fourth", commit)
    assert pull("s3://models/moving", tmp_path / "first", commit)[0] == FILES
    assert pull(f"s3://models/moving@{'a' * 40}", tmp_path / "first")[0] == FILES | changed


@pytest.mark.parametrize(
    ("uri", "variables", "cause"),
    [
        ("s3://absent/m", {}, "404 NoSuchBucket"),
        ("s3://models/absent", {}, "no object absent/"),
        ("s3://models/m", {"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}, "403 SignatureDoesNotMatch. Check the keys"),
        ("s3://models/m", {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "No keys were found"),
        ("oci://REGISTRY/absent:v1", {}, "no such image"),
        ("oci://REGISTRY/absent:v1", {"DOCKER_CONFIG": "/absent"}, "401 Unauthorized. Check .* storage.oci.pullSecret"),
    ],
)
def test_a_wrong_name_or_key_is_named_and_no_key_is(registry, tmp_path, monkeypatch, uri, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    with pytest.raises(SourceError, match=cause) as error:
        pull(uri.replace("REGISTRY", registry.address), tmp_path)
    assert error.value.outlook == "lasting"
    assert "the-tests" not in error.value.message


def test_an_artifact_stays_at_its_digest_when_its_tag_moves_and_a_role_takes_only_its_shards(registry, tmp_path):
    uri = f"oci://{registry.address}/team/chat:{'a' * 40}"
    digest = registry.push("team/chat", "a" * 40, files=FILES | {"../escape.json": b"{}"})
    assert pull(uri, tmp_path / "first") == (FILES, digest)
    registry.push("team/chat", "a" * 40, files=FILES | {"config.json": b'{"new": 1}'})
    files, _ = pull(uri, tmp_path / "second", digest, prefix="tower")
    assert files == {name: data for name, data in FILES.items() if name != DECODER}
    assert pull(uri, tmp_path / "first")[0]["config.json"] == b'{"new": 1}'
    assert not list(tmp_path.rglob("escape.json"))


def test_an_images_layers_are_applied_in_order_and_no_name_leads_out_of_the_folder(registry, tmp_path):
    (tmp_path / "private.json").write_text("private")
    base = {
        "etc/base.json": b"{}",
        "models/config.json": b"old",
        "models/gone.json": b"{}",
        "models/out": str(tmp_path),
    }
    top = {f"./models/{name}": data for name, data in FILES.items()} | {"models/.wh.gone.json": b""}
    top |= {"models/../../../../../escape.json": b"{}", "models/linked.json": str(tmp_path / "private.json")}
    top |= {"models/out/private.json": b"overwritten"}
    registry.push("car", "latest", archives=[archive(base), archive(top)])
    expected = FILES | {"out/private.json": b"overwritten"}
    assert pull(f"oci://{registry.address}/car", tmp_path / "cache")[0] == expected
    assert (tmp_path / "private.json").read_text() == "private"
    assert not list(tmp_path.rglob("escape.json"))
    assert sorted(files_in(next((tmp_path / "cache").glob("*/blobs"))).values()) == sorted(expected.values())


def test_a_token_is_asked_for_with_the_login_and_neither_goes_to_any_other_host(registry):
    seen = []

    def answer(request):
        seen.append((request.url.host, request.headers.get("Authorization", "").split(" ")[0]))
        if request.url.host == "tokens.test":
            assert request.url.params["scope"] == "repository:chat:pull"
            return httpx2.Response(200, json={"token": "granted"})
        if request.url.host == "cdn.test":
            return httpx2.Response(200)
        if request.headers.get("Authorization") == "Bearer granted":
            return httpx2.Response(307, headers={"Location": "http://cdn.test/blob"})
        return httpx2.Response(401, headers={"WWW-Authenticate": 'Bearer realm="http://tokens.test/",service="a,b"'})

    url = httpx2.URL(f"http://{registry.address}/v2/chat")
    client = httpx2.Client(
        transport=httpx2.MockTransport(answer), auth=RegistryAuth(url, "chat"), follow_redirects=True
    )
    assert client.get(client.get(url).url).is_success
    assert seen == [(url.host, ""), ("tokens.test", "Basic"), (url.host, "Bearer"), ("cdn.test", ""), ("cdn.test", "")]


def test_split_pods_serve_from_both_stores_beside_a_model_that_is_not_there(bucket, registry, zoo, tmp_path):
    reference = zoo["llava"]
    files = files_in(zoo.root / "llava")
    bucket.upload("llava", files)
    registry.push("llava", "v1", archives=[archive({f"models/{name}": data for name, data in files.items()})])
    uris = {"s3": "s3://models/llava", "oci": f"oci://{registry.address}/llava:v1", "absent": "s3://absent/llava"}
    models = [zoo.model("llava") | {"name": name, "uri": uri} for name, uri in uris.items()]
    environment = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
    with serve(tmp_path, {"models": models, "prefill": {}, "decode": {}}, environment) as pods:
        for name in ("s3", "oci"):
            check(pods, name, reference, ["Where are you from?"])
        status = pods.status()
    assert "NoSuchBucket" in str(status["models"]["absent"])
    assert len({pod["report"]["models"]["s3"]["commit"] for pod in status["pods"]} - {None}) == 1
    assert "the-tests" not in str(status) + (tmp_path / "serve.log").read_text()
