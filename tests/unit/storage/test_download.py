"""Fetching a model from a mirror on loopback that fails on cue. `huggingface_hub` is the judge of the cache."""

import asyncio
import dataclasses
import errno
import json
import os
import socket
import time

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from quartet_server.contract.backoff import Backoff
from quartet_server.contract.settings import HubSource
from quartet_server.storage import hub_cache, snapshot
from quartet_server.storage.background import DownloadThread
from quartet_server.storage.download import Download
from quartet_server.storage.errors import SourceError
from quartet_server.storage.file_client import Hub, retry_after
from tests.support.mirror import Fault, Mirror
from tests.unit.gateway.scripted import until

pytestmark = pytest.mark.timeout(60)

THREAD = DownloadThread()
REPO = "org/tiny"
TOWER = "model-00001-of-00002.safetensors"
DECODER = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def shard(name, seed):
    return safetensors.numpy.save({name: np.random.default_rng(seed).random(20_000, dtype=np.float32)})


def index(**shard_by_tensor):
    return json.dumps({"weight_map": shard_by_tensor}).encode()


FILES = {
    "config.json": b"{}",
    INDEX: index(tower=TOWER, decoder=DECODER),
    TOWER: shard("tower", 1),
    DECODER: shard("decoder", 2),
}


@pytest.fixture
def mirror():
    with Mirror().running() as mirror:
        mirror.publish(REPO, **FILES)
        yield mirror


@pytest.fixture
def hub(mirror, tmp_path, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)  # reading it would take most of each test's time
    return Hub(mirror.url, tmp_path / "cache", offline=False, longest_silence_seconds=30, backoff=Backoff(0.001, 0.001))


async def fetch(hub, prefixes=("",), on_progress=lambda _: None, **source):
    download = Download(HubSource(**{"repo": REPO} | source), hub, on_progress)
    folder = await THREAD.run(download.fetch_small_files())
    await THREAD.run(download.fetch_weights({str(folder): prefixes}))
    await THREAD.run(download.finish())
    return folder


async def failure(hub, **source):
    with pytest.raises(SourceError) as caught:
        await fetch(hub, **source)
    return caught.value


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def partial_sizes(hub):
    return [file.stat().st_size for file in hub.cache.rglob("*.incomplete")]


async def stall(mirror, hub):
    """Starts a download, and returns its task once it hangs with 30,000 bytes of the decoder's shard."""
    mirror.faults = [Fault("stall", f"cdn/{mirror.heads[REPO]}/{DECODER}", times=1, after=30_000)]
    task = asyncio.create_task(fetch(hub))
    await until(lambda: any(hub.cache.rglob(TOWER)) and partial_sizes(hub) == [30_000])
    return task


async def stop(task):
    task.cancel()
    await asyncio.wait([task])
    await THREAD.run(asyncio.sleep(0.01))  # the download's own tasks end after their caller


# What is fetched


async def test_only_the_indexed_weights_and_the_templates_are_fetched(mirror, hub):
    wanted = FILES | {"additional_chat_templates/tool_use.jinja": b"t", "1_Pooling/config.json": b"[]"}
    others = ["model.fp32-00001-of-00002.safetensors", "model.safetensors.index.fp32.json", "consolidated.safetensors"]
    others += ["run.py", "pytorch_model.bin", "pytorch_model.bin.index.json", "original/params.json"]
    others += [f"onnx/{number}.json" for number in range(30)]  # so that the listing has several pages
    mirror.publish(REPO, **wanted, **{name: name.encode() for name in others})
    assert contents(await fetch(hub)) == wanted
    assert mirror.bytes_sent() == {name: len(data) for name, data in wanted.items()}


async def test_a_single_file_goes_before_an_index_as_in_transformers(mirror, hub):
    mirror.publish(REPO, **FILES, **{"model.safetensors": shard("all", 3)})
    assert set(contents(await fetch(hub))) == {"config.json", "model.safetensors"}


async def test_of_another_roles_shard_only_the_header_and_samples_are_fetched(mirror, hub):
    assert DECODER not in contents(await fetch(hub, ["tower"]))
    assert mirror.bytes_sent()[DECODER] < 2000
    assert sum(request.path.endswith(f"resolve/{mirror.heads[REPO]}/{DECODER}") for request in mirror.requests) == 1
    assert contents(await fetch(hub, ["decoder"])) == FILES


async def test_a_mirror_that_knows_no_ranges_gives_whole_files(mirror, hub):
    mirror.serves_ranges = False
    mirror.faults = [Fault("drop", f"cdn/{mirror.heads[REPO]}/{TOWER}", times=1, after=30_000)]
    assert contents(await fetch(hub, ["tower"])) == FILES


async def test_a_folder_or_a_voice_of_a_repository_is_fetched_alone(mirror, hub):
    voices = {f"en/{name}.onnx{suffix}": f"{name}{suffix}".encode() for name in "ab" for suffix in ("", ".json")}
    mirror.publish(REPO, **voices, **{f"small/{name}": data for name, data in FILES.items()})
    assert (await fetch(hub, path="en/b.onnx")).read_bytes() == b"b"
    assert set(mirror.bytes_sent()) == {"en/b.onnx", "en/b.onnx.json"}
    assert contents(await fetch(hub, path="small")) == FILES
    assert "several voices. End the uri with one, such as a.onnx." in (await failure(hub, path="en")).message


# A hub that fails


@pytest.mark.parametrize("kind", ["status", "drop", "corrupt"])
async def test_a_passing_fault_is_tried_again_and_progress_never_falls(mirror, hub, kind):
    spoilt = Fault(kind, f"cdn/{mirror.heads[REPO]}/{DECODER}", times=1, status=403, after=30_000)
    mirror.faults = [Fault("status", "/api/", times=2, status=429), Fault("status", "config", 2, 502), spoilt]
    progress = []
    assert contents(await fetch(hub, on_progress=progress.append)) == FILES
    assert not any(fault.times for fault in mirror.faults)
    assert progress[-1] == (sum(map(len, FILES.values())),) * 2
    for series in ([step.arrived for step in progress], [step.share for step in progress]):
        assert series == sorted(series)


async def test_a_link_that_keeps_breaking_loses_no_byte(mirror, hub):
    mirror.faults = [Fault("drop", "/cdn/", after=10_000)]
    assert contents(await fetch(hub)) == FILES
    assert mirror.bytes_sent()[DECODER] == len(FILES[DECODER])


async def test_a_stalled_answer_times_out_and_is_resumed(mirror, hub):
    hub.longest_silence_seconds = 0.2
    mirror.faults = [Fault("stall", f"cdn/{mirror.heads[REPO]}/{DECODER}", times=1, after=30_000)]
    assert contents(await fetch(hub)) == FILES
    assert 30_000 in {request.start for request in mirror.requests}


@pytest.mark.parametrize(
    ("fault", "words", "outlook"),
    [
        (Fault("silence"), "sent nothing for", "passing"),
        (Fault("status", status=429), "answered 429", "passing"),
        (Fault("status", "/cdn/", status=503), "answered 503", "passing"),
        (Fault("status", status=401), "If it is private, set hub.tokenSecret", "lasting"),
        (Fault("status", "resolve", status=403, headers={"X-Error-Code": "GatedRepo"}), "gated", "lasting"),
        (Fault("status", status=200), "does not answer as the hub does", "lasting"),
        (Fault("corrupt", "/cdn/"), "another SHA-256", "lasting"),
    ],
)
async def test_a_fault_that_stays_is_reported_with_its_outlook(mirror, hub, fault, words, outlook):
    if fault.kind == "silence":
        hub.longest_silence_seconds = 0.02
    mirror.faults = [fault]
    error = await failure(hub)
    assert error.message.startswith("hf://org/tiny cannot be downloaded: ")
    assert words in error.message
    assert "signature" not in error.message
    assert error.outlook == outlook


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({TOWER: None}, f"names {TOWER}, which the repository does not have"),
        ({INDEX: None}, "no model.safetensors"),
        ({INDEX: index(tower="../tower.safetensors")}, "no file of its folder"),
    ],
)
async def test_a_repository_without_its_weights_is_refused(mirror, hub, changes, words):
    mirror.publish(REPO, **FILES | changes)
    assert words in (await failure(hub)).message
    assert not mirror.bytes_sent(".safetensors")


async def test_the_hub_is_left_alone_for_as_long_as_it_asks(mirror, hub):
    mirror.faults = [Fault("status", times=1, status=429, headers={"Retry-After": 600})]
    for _ in range(2):
        error = await failure(hub)
        assert "asks for a pause" in error.message
        assert error.outlook == "passing"
    assert len(mirror.requests) == 1
    hub.paused_until[hub.endpoint] = time.monotonic() + 0.01
    assert contents(await fetch(hub)) == FILES


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "Thu, 01 Jan 1970 00:02:00 GMT"}, 20),
        ({"ratelimit": '"api";r=0;t=55'}, 55),
        ({"ratelimit": '"api";r=3;t=55'}, 0),
        ({"Retry-After": "soon"}, 0),
        ({"Retry-After": "-1"}, 0),
    ],
)
def test_a_pause_is_read_in_each_form(headers, seconds):
    assert retry_after(headers, now=100) == seconds


@pytest.mark.parametrize("fault", [Fault("silence"), Fault("status", status=503), Fault("status", status=401)])
async def test_a_cached_model_is_used_after_one_try(mirror, hub, fault):
    folder = await fetch(hub)
    hub.longest_silence_seconds = 0.1
    mirror.faults = [fault]
    mirror.requests.clear()
    assert await fetch(hub) == folder
    assert len(mirror.requests) <= 1


async def test_a_commit_that_did_not_arrive_leaves_the_last_in_use(mirror, hub):
    folder = await fetch(hub)
    mirror.publish(REPO, **FILES | {DECODER: shard("decoder", 3)})
    mirror.faults = [Fault("status", "/cdn/", status=500)]
    await failure(hub)
    hub.offline = True
    assert await fetch(hub) == folder


async def test_stuck_downloads_delay_no_other_download_and_no_other_work(mirror, hub):
    stuck_count = 40  # more than asyncio's own pool ever has threads
    mirror.faults = [Fault("silence", "stuck/")]
    stuck = [asyncio.create_task(fetch(hub, repo=f"stuck/{number}")) for number in range(stuck_count)]
    await until(lambda: len(mirror.requests) == stuck_count)
    assert await asyncio.to_thread(contents, await fetch(hub)) == FILES
    assert not any(request.is_over for request in mirror.requests[:stuck_count])
    for task in stuck:
        await stop(task)


# Partial files


async def test_a_stopped_download_is_resumed_by_the_next(mirror, hub):
    await stop(await stall(mirror, hub))
    assert contents(await fetch(hub)) == FILES
    assert mirror.bytes_sent()[DECODER] == len(FILES[DECODER])
    assert not partial_sizes(hub)


async def test_a_pod_waits_for_the_one_that_has_a_file_and_takes_over_from_it(mirror, hub):
    first = await stall(mirror, hub)
    progress = []
    second = asyncio.create_task(fetch(hub, on_progress=progress.append))
    await until(lambda: progress and progress[-1].total)
    assert progress[-1].total - progress[-1].arrived == len(FILES[DECODER]) - 30_000
    await stop(first)
    assert contents(await second) == FILES
    assert mirror.bytes_sent() == {name: len(data) for name, data in FILES.items()}


async def test_a_partial_file_with_wrong_bytes_is_fetched_anew(mirror, hub):
    await stop(await stall(mirror, hub))
    next(hub.cache.rglob("*.incomplete")).write_bytes(bytes(30_000))
    assert contents(await fetch(hub)) == FILES


async def test_partial_files_that_nobody_will_resume_are_removed(mirror, hub):
    await stop(await stall(mirror, hub))
    files = FILES | {DECODER: shard("decoder", 3)}
    mirror.publish(REPO, **files)
    left = {
        "of an older release": hub.cache / "models--org--tiny/blobs/abc.1234abcd.incomplete",
        "abandoned": hub.cache / "models--org--other/blobs/abc.incomplete",
        "recent": hub.cache / "models--org--other/blobs/def.incomplete",
    }
    for file in left.values():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"x")
    os.utime(left["abandoned"], (0, time.time() - hub_cache.ABANDONED_SECONDS - 1))
    assert contents(await fetch(hub)) == files
    assert list(hub.cache.rglob("*.incomplete")) == [left["recent"]]


async def test_a_file_that_another_pod_is_writing_is_not_removed(mirror, hub):
    first = await stall(mirror, hub)
    mirror.publish(REPO, **FILES | {DECODER: shard("decoder", 3)})
    await fetch(hub)
    assert partial_sizes(hub) == [30_000]
    await stop(first)


# The volume


async def test_a_model_that_has_no_room_is_refused_before_its_weights(mirror, hub, monkeypatch):
    monkeypatch.setattr(snapshot, "free_bytes", lambda _: 100_000)
    assert "give hub.cacheClaim a larger claim" in (await failure(hub)).message
    assert not mirror.bytes_sent(".safetensors")


async def test_a_cache_that_cannot_be_written_names_its_owner(hub, monkeypatch):
    """The tests may run as root, whom no mode stops."""

    def refuse(path, *_):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    hub.cache.mkdir(mode=0o550)
    monkeypatch.setattr(os, "mkdir", refuse)
    message = (await failure(hub)).message
    assert f"{hub.cache} has the owner {os.geteuid()}:{os.getegid()} and the mode 0550" in message
    assert "fsGroup" in message


async def test_a_volume_without_links_holds_the_files_themselves(hub, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "symlink", refuse)
    assert contents(await fetch(hub)) == FILES


# The hub's own client and variables


@pytest.mark.parametrize("hub_state", ["up", "down", "offline"])
async def test_a_cache_that_the_hubs_client_wrote_opens_with_no_download(mirror, hub, hub_state):
    folder = huggingface_hub.snapshot_download(REPO, endpoint=mirror.url, cache_dir=hub.cache)
    mirror.requests.clear()
    mirror.faults = [Fault("status", status=503)] if hub_state == "down" else []
    hub.offline = hub_state == "offline"
    assert str(await fetch(hub)) == folder
    assert not mirror.bytes_sent()
    assert bool(mirror.requests) != hub.offline


async def test_an_older_cache_without_the_further_templates_opens_offline_and_gets_them_online(mirror, hub):
    template = "additional_chat_templates/tool_use.jinja"
    mirror.publish(REPO, **FILES, **{template: b"t"})
    huggingface_hub.snapshot_download(REPO, endpoint=mirror.url, cache_dir=hub.cache, ignore_patterns="*/*")
    hub.offline = True
    assert contents(await fetch(hub)) == FILES
    hub.offline = False
    assert template in contents(await fetch(hub))


async def test_the_hubs_client_reads_our_cache(mirror, hub):
    mirror.publish(REPO, **FILES, **{"README.md": b"unfetched"})
    await fetch(hub, ["tower"])
    folder = await fetch(hub)
    assert huggingface_hub.snapshot_download(REPO, cache_dir=hub.cache, local_files_only=True) == str(folder)
    scan = huggingface_hub.scan_cache_dir(hub.cache)
    assert not scan.warnings
    assert scan.size_on_disk == sum(map(len, FILES.values()))
    mirror.requests.clear()
    huggingface_hub.snapshot_download(REPO, endpoint=mirror.url, cache_dir=hub.cache)
    assert set(mirror.bytes_sent()) == {"README.md"}


async def test_offline_nothing_is_asked(mirror, hub):
    hub.offline = True
    assert "not in the cache" in (await failure(hub)).message
    assert not mirror.requests


async def test_the_token_goes_to_the_hub_and_never_to_another_host(mirror, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with Mirror().running() as cdn:
        cdn.publish(REPO, **FILES)
        mirror.cdn = cdn.url
        await fetch(hub, ["tower"])
    assert {request.token for request in mirror.requests} == {"Bearer hf_secret"}
    assert {request.token for request in cdn.requests} == {None}
    assert set(cdn.bytes_sent()) == {TOWER, DECODER}


@pytest.mark.parametrize("variable", ["http_proxy", "all_proxy"])
async def test_a_proxy_is_obeyed(mirror, hub, monkeypatch, variable):
    """The mirror stands in for the proxy, and nothing listens at the endpoint."""
    monkeypatch.setenv(variable, mirror.url)
    monkeypatch.setenv("no_proxy", "")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        hub.endpoint = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        assert contents(await fetch(hub)) == FILES
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        error = await failure(dataclasses.replace(hub), repo="org/other")
    assert "the connection to 127.0.0.1 failed" in error.message
    assert error.outlook == "passing"
