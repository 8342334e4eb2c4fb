"""LoRA adapters through separate pods, against peft."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import openai
import pytest

from tests.support.chat import ask, check, question
from tests.support.deployment import eventually, serve
from tests.support.lora import save_lora
from tests.support.mirror import Mirror
from tests.support.paths import TOLERANCE

pytestmark = pytest.mark.long

NAMES = [f"team-{number}" for number in range(8)]
UNUSED = [f"unused-{number}" for number in range(20)]
WRONG = {
    "dora": "use_dora",
    "other-model": "made for this model",
    "absent": "no adapter_config.json",
    "bin": "adapter_model.safetensors",
}


@pytest.fixture(scope="module")
def pods(zoo, tmp_path_factory):
    """Prefill has two ranks, and decode has two pods of one. The first adapter comes from a hub."""
    root = tmp_path_factory.mktemp("adapters")
    references = {"llama": zoo["llama"], "llava": zoo["llava"]}
    for seed, name in enumerate(NAMES):
        references[name] = replace(zoo["llama"], model=save_lora(root / name, zoo["llama"].model, seed, r=4 + seed))
    in_decoder = r".*language_model.*\.(q|v|down)_proj"
    references["sees"] = replace(
        zoo["llava"], model=save_lora(root / "sees", zoo["llava"].model, target_modules=in_decoder)
    )
    save_lora(root / "dora", zoo["llama"].model, use_dora=True)
    save_lora(root / "other-model", zoo["gpt_neox"].model)
    save_lora(root / "tower", zoo["llava"].model, target_modules=["q_proj"])
    shutil.copytree(root / NAMES[1], root / "changing")
    save_lora(root / "cold", zoo["llama"].model, seed=99)
    uris = {name: f"file://{root / name}" for name in (*NAMES, *WRONG, "changing", "cold")}
    uris |= {NAMES[0]: "hf://team/lora", "bin": "hf://team/pickled"} | dict.fromkeys(UNUSED, uris[NAMES[2]])
    of_llava = [{"name": name, "uri": f"file://{root / name}"} for name in ("sees", "tower")]
    models = [
        zoo.model("llama", adapters=[{"name": name, "uri": uri} for name, uri in uris.items()], maxLoadedAdapters=8),
        zoo.model("llava", adapters=of_llava),
    ]
    spec = {"models": models, "visual": {}, "prefill": {"tensorParallel": 2}, "decode": {"replicas": 2}}
    with Mirror().running() as mirror:
        mirror.publish("team/lora", root / NAMES[0], **{"model.safetensors": b"the merged model"})
        mirror.publish("team/pickled", **{"adapter_config.json": b"{}", "adapter_model.bin": b"pickle"})
        environment = {"HF_ENDPOINT": mirror.url, "HF_HUB_CACHE": str(root / "cache"), "HF_HUB_OFFLINE": "0"}
        with serve(root, spec, environment) as deployment:
            deployment.references = references
            deployment.root = root
            eventually(lambda: all(each["state"] != "loading" for each in adapter_reports(deployment)))
            assert "model.safetensors" not in mirror.bytes_sent()
            yield deployment


def adapter_reports(pods, name=None):
    models = [model for pod in pods.status()["pods"] if pod["report"] for model in pod["report"]["models"].values()]
    return [report for model in models for each, report in model["adapters"].items() if name in (None, each)]


@contextlib.contextmanager
def settings_changed(pods, change):
    """Edits the list of Llama's adapters in every pod's settings, as the kubelet does when the spec has changed."""
    processes = [*pods.processes("quartet_server.worker"), *pods.processes("quartet_server.gateway")]
    files = {Path(words[words.index("--settings") + 1]) for words in (process.cmdline() for process in processes)}
    before = {file: file.read_text() for file in files}

    def write(file, text):
        file.with_suffix(".new").write_text(text)
        file.with_suffix(".new").replace(file)

    for file, text in before.items():
        settings = json.loads(text)
        change(settings["models"][0]["adapters"], "workers" in settings)
        write(file, json.dumps(settings))
    try:
        yield
    finally:
        for file, text in before.items():
            write(file, text)


def tokens(pods, name, **options):
    return ask(pods, name, question(pods.references["llama"]), **options).choices[0].token_ids


def test_listed_adapters_take_no_memory_and_are_models_with_a_parent(pods):
    assert pods.metric("decode", "quartet_adapter_bytes") == 0
    listed = {model.id: model for model in pods.client.models.list()}
    assert listed.keys() >= {"llama", *NAMES, *UNUSED}
    assert listed[NAMES[0]].parent == "llama"
    assert listed[NAMES[0]].state == "ready"
    assert listed["dora"].state == "failed"


def test_eight_adapters_and_the_base_in_one_batch_each_give_pefts_tokens(pods):
    names = ["llama", *NAMES]
    prompt = question(pods.references["llama"])
    for is_cached in (False, True):
        with pods.growth("decode", "prefill_tokens") as grown, ThreadPoolExecutor(9) as threads:
            replies = list(threads.map(lambda name: check(pods, name, pods.references[name], prompt), names))
        assert [reply.model for reply in replies] == names
        assert len({tuple(reply.choices[0].token_ids) for reply in replies}) == 9
        assert {bool(reply.usage.prompt_tokens_details.cached_tokens) for reply in replies} == {is_cached}
        assert grown == [0]
    assert pods.gateway_metric("requests_total", model=NAMES[0]) == 2
    assert pods.metric("prefill", "quartet_adapter_loads_total") == 8
    assert pods.metric("prefill", "quartet_adapter_bytes") > 0


def test_streams_on_eight_adapters_go_on_with_pefts_tokens_when_their_pod_dies(pods):
    prompt = question(pods.references["llama"], 1)
    with ThreadPoolExecutor(9) as threads:
        streams = list(
            threads.map(lambda name: ask(pods, name, prompt, max_tokens=1500, stream=True), ["llama", *NAMES])
        )
    moves = pods.gateway_metric("moves_total", reason="lost")
    answers = [next(chunk.choices[0].token_ids for chunk in stream if chunk.choices[0].token_ids) for stream in streams]
    pods.listener(max(pods.pods("decode"), key=lambda pod: pods.pod_metric(pod, "quartet_requests_running"))).kill()
    for name, stream, answer in zip(["llama", *NAMES], streams, answers, strict=True):
        answer += [token for chunk in stream for token in chunk.choices[0].token_ids]
        _, logits = pods.references[name].logits(prompt, answer)
        assert len(answer) == 1500
        assert (logits.amax(1) - logits[range(1500), answer]).max() < TOLERANCE
    assert pods.gateway_metric("moves_total", reason="lost") > moves
    eventually(lambda: pods.healthy() and all(each["state"] != "loading" for each in adapter_reports(pods)))


def test_an_adapter_of_the_language_model_answers_about_images(pods):
    check(pods, "sees", pods.references["sees"], question(pods.references["sees"]))


@pytest.mark.parametrize(("name", "cause"), [*WRONG.items(), ("tower", "vision_tower")])
def test_a_wrong_adapter_is_refused_with_its_cause(pods, name, cause):
    with pytest.raises(openai.InternalServerError, match=cause):
        tokens(pods, name)
    status = pods.status()["models"]["llava" if name == "tower" else "llama"]
    assert status["state"] == "ready"
    assert cause in status["adapters"][name]["error"]


def test_files_that_are_replaced_in_their_folder_change_the_answer(pods):
    assert tokens(pods, "changing") == tokens(pods, NAMES[1])
    shutil.copytree(pods.root / NAMES[3], pods.root / "changing", dirs_exist_ok=True)
    wanted = {adapter_reports(pods, NAMES[3])[0]["fingerprint"]}
    eventually(lambda: {each["fingerprint"] for each in adapter_reports(pods, "changing")} == wanted)
    eventually(lambda: tokens(pods, "changing") == tokens(pods, NAMES[3]))


def test_a_request_waits_for_new_files_if_the_old_ones_are_not_in_memory(pods):
    shutil.copytree(pods.root / NAMES[4], pods.root / "cold", dirs_exist_ok=True)
    assert tokens(pods, "cold") == tokens(pods, NAMES[4])


def test_the_list_changes_under_a_running_stream_and_no_model_is_loaded_again(pods):
    def change(adapters, is_gateway):
        """team-4 gets the files of team-5, team-6 becomes "new", and team-7 goes."""
        if not is_gateway:
            adapters[4]["source"] = adapters[5]["source"]
        adapters[6] = "new" if is_gateway else adapters[6] | {"name": "new"}
        del adapters[7]

    expected = {name: tokens(pods, name) for name in NAMES}
    long_answer = tokens(pods, NAMES[7], max_tokens=300)
    stream = ask(pods, NAMES[7], question(pods.references["llama"]), max_tokens=300, stream=True)
    with pods.growth("decode", "model_loads") as grown, settings_changed(pods, change):
        eventually(lambda: "new" in {model.id for model in pods.client.models.list()})
        assert tokens(pods, "new") == expected[NAMES[6]]
        eventually(lambda: tokens(pods, NAMES[4]) == expected[NAMES[5]])
        with pytest.raises(openai.NotFoundError):
            tokens(pods, NAMES[7])
        assert [token for chunk in stream for token in chunk.choices[0].token_ids] == long_answer
    assert grown == [0]


def test_a_release_frees_the_adapters_and_the_next_request_reads_its_own_again(pods):
    before = tokens(pods, NAMES[0])
    eventually(lambda: pods.order("prefill", "release", "llama")["done"])
    assert pods.metric("prefill", "quartet_adapter_bytes", model="llama") == 0
    assert tokens(pods, NAMES[0], extra_body={"disable_prompt_cache": True}) == before
    assert pods.metric("prefill", "quartet_adapter_bytes", model="llama") > 0
