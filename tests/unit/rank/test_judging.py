"""Judging a model from its small files, and fetching for a role only what it loads."""

import asyncio
import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from msgspec.structs import replace

from quartet_server.contract.settings import HubSource, WorkerModel, WorkerSettings
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.models.weights import Weights
from quartet_server.rank.plan import LoadPlan, inspect_model
from quartet_server.storage.download import Download
from quartet_server.storage.file_client import Hub
from quartet_server.wire.rank_messages import ModelProfile, Unsupported, WeightsNeeded
from tests.support import scorers
from tests.support.mirror import Mirror
from tests.support.zoo import TEXT, ZOO

CPU = torch.device("cpu")
MODEL = WorkerModel(name="m", source=HubSource(repo="org/tiny"))
ALL_STAGES = ("visual", "audio", "prefill", "decode")


@pytest.fixture
def mirror(monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)  # reading it would take much of each test's time
    with Mirror().running() as mirror:
        yield mirror


def settings_of(*stages):
    return WorkerSettings(role=stages[-1], stages={stage: {} for stage in stages}, device="cpu", models=[])


def prepare(mirror, cache, *stages):
    """Takes the steps that a worker takes, and returns the model's folder with the rank's last answer."""

    async def steps():
        download = Download(MODEL.source, Hub(mirror.url, cache, offline=False), lambda _: None)
        folder = await download.fetch_small_files()
        answer = inspect_model(settings_of(*stages), MODEL, folder, CPU)
        if isinstance(answer, WeightsNeeded):
            await download.fetch_weights(answer.prefixes)
            answer = inspect_model(settings_of(*stages), MODEL, folder, CPU)
        return folder, answer

    return asyncio.run(steps())


def sharded(folder):
    """Returns the changes to a repository that give each module of its checkpoint, two levels down, a shard."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    shard_by_tensor = {name: "-".join(name.split(".")[:2]) + ".safetensors" for name in tensors}
    files = {"model.safetensors": None, "model.safetensors.index.json": index(shard_by_tensor)}
    for shard in set(shard_by_tensor.values()):
        files[shard] = safetensors.torch.save(
            {name: tensors[name] for name in tensors if shard_by_tensor[name] == shard}
        )
    return files


def index(shard_by_tensor):
    return json.dumps({"metadata": {}, "weight_map": shard_by_tensor}).encode()


def load_parts(folder, *stages):
    for planned in LoadPlan(settings_of(*stages), MODEL, folder, CPU).parts.values():
        with torch.inference_mode():
            planned.part.load(Weights(planned.checkpoint, planned.backend, TensorParallelGroup()))


def check_each_role(mirror, tmp_path, original, stages=ALL_STAGES):
    """Each role can load what it fetched, and agrees with a pod that has the whole checkpoint in one file."""
    mirror.publish("org/tiny", original, **sharded(original))
    for stage in stages:
        folder, profile = prepare(mirror, tmp_path / stage, stage)
        whole = inspect_model(settings_of(stage), MODEL, original, CPU)
        assert replace(profile, prefixes=None) == replace(whole, prefixes=None)  # those name each one's own folder
        load_parts(folder, stage)


def shards_in(cache):
    return {file.name for file in cache.rglob("*.safetensors")}


def test_a_role_fetches_only_the_shards_that_it_loads(zoo, mirror, tmp_path):
    assert zoo["idefics3"]
    check_each_role(mirror, tmp_path, zoo.root / "idefics3", ["visual", "audio", "decode"])
    assert shards_in(tmp_path / "visual") == {"model-vision_model.safetensors", "model-connector.safetensors"}
    assert shards_in(tmp_path / "decode") == {"model-text_model.safetensors", "lm_head-weight.safetensors"}
    assert not shards_in(tmp_path / "audio")


@pytest.mark.long
@pytest.mark.parametrize("name", [*ZOO, "whisper", "entailment", "gliclass", "embedder"])
def test_every_family_is_accepted_from_its_small_files_and_loads_from_its_own_shards(zoo, mirror, tmp_path, name):
    savers = {
        "entailment": scorers.save_entailment,
        "gliclass": scorers.save_gliclass,
        "embedder": lambda folder: scorers.save_embedder(folder, "bert", ["mean"], dense=True),
    }
    original = tmp_path / name if name in savers else zoo.root / name
    assert savers[name](original) if name in savers else zoo[name]
    mirror.publish("org/tiny", original)
    _, profile = prepare(mirror, tmp_path / "single", *ALL_STAGES)
    assert isinstance(profile, ModelProfile)
    check_each_role(mirror, tmp_path, original, profile.stages)


@pytest.mark.long
def test_a_talkers_codec_is_fetched_by_the_role_that_runs_it(zoo, mirror, tmp_path, monkeypatch):
    assert zoo["pocket"]
    original = zoo.root / "pocket"
    processor = json.loads((original / "processor_config.json").read_text())
    processor["audio_tokenizer"]["audio_tokenizer_name_or_path"] = "org/codec"
    mirror.publish("org/tiny", original, **{"processor_config.json": json.dumps(processor).encode()})
    mirror.publish("org/codec", original / "codec")
    fingerprints = set()
    for stage, repository in (("decode", "models--org--tiny"), ("audio", "models--org--codec")):
        cache = tmp_path / stage
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
        folder, profile = prepare(mirror, cache, stage)
        load_parts(folder, stage)
        fingerprints.add(profile.fingerprint)
        assert list((cache / repository).rglob("model.safetensors"))
    assert len(fingerprints) == 1
    assert not list((tmp_path / "decode/models--org--codec").rglob("model.safetensors"))


def refusal(zoo, mirror, tmp_path, config, **changes):
    """Returns why a Llama's repository is refused once it has this config and 32 shards, none of which is fetched."""
    assert zoo["llama"]
    shards = {f"model-{number:05}-of-00032.safetensors": b"never read" for number in range(1, 33)}
    tensors = ["model.embed_tokens.weight", *(f"model.layers.{number}.weight" for number in range(31))]
    files = {"model.safetensors": None, "model.safetensors.index.json": index(dict(zip(tensors, shards, strict=True)))}
    mirror.publish("org/tiny", zoo.root / "llama", **{"config.json": config.encode()}, **files, **shards, **changes)
    _, answer = prepare(mirror, tmp_path, "decode")
    assert isinstance(answer, Unsupported)
    assert not any(request.path.endswith(".safetensors") for request in mirror.requests)
    return answer.reason


def config_of(model_type, **fields):
    return transformers.AutoConfig.for_model(model_type, **fields).to_json_string()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (lambda: config_of("doge", **TEXT), "kind of attention that is not supported"),
        (lambda: config_of("llama", **TEXT, quantization_config={"quant_method": "hqq"}), "quantised"),
        (lambda: config_of("mixtral", **TEXT), "no tensor model.layers.0.self_attn.q_proj.weight"),
        (lambda: json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}), "Quartet runs none"),
        (lambda: json.dumps({"model_type": "of_next_year"}), "a later release of Quartet"),
    ],
)
def test_an_unsupported_model_is_refused_before_any_weights(zoo, mirror, tmp_path, config, words):
    reason = refusal(zoo, mirror, tmp_path, config())
    assert words in reason
    assert "pip install" not in reason
    assert "trust_remote_code" not in reason


@pytest.mark.parametrize("tokenizer_class", ["LlamaTokenizer", "PreTrainedTokenizerFast", None])
def test_a_missing_tokenizer_is_named(zoo, mirror, tmp_path, tokenizer_class):
    config = json.dumps({"tokenizer_class": tokenizer_class}).encode() if tokenizer_class else None
    changes = {"tokenizer.json": None, "tokenizer_config.json": config}
    reason = refusal(zoo, mirror, tmp_path, config_of("llama", **TEXT), **changes)
    assert "no tokenizer.json" in reason
    assert "sentencepiece" not in reason


def test_a_new_template_changes_the_cards_digest_and_not_the_fingerprint(zoo, tmp_path):
    assert zoo["llama"]
    folder = shutil.copytree(zoo.root / "llama", tmp_path / "model")
    before = inspect_model(settings_of("decode"), MODEL, folder, CPU)
    assert inspect_model(settings_of("decode"), MODEL, folder, CPU).card_digest == before.card_digest
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    after = inspect_model(settings_of("decode"), MODEL, folder, CPU)
    assert after.fingerprint == before.fingerprint
    assert after.card_digest != before.card_digest
