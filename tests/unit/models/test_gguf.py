"""GGUF files, against transformers on the weights as the `gguf` package dequantises them."""

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from quartet_server.kernels.backend import Projection, tensor_bytes
from quartet_server.models.cards import ChatCardBuilder, end_tokens, load_tokenizer
from quartet_server.models.errors import DamagedCheckpointError, LoadError
from quartet_server.models.gguf import checkpoint as gguf_checkpoint
from quartet_server.models.gguf.blocks import read_blocks
from quartet_server.models.opening import open_checkpoint
from quartet_server.storage.gguf_format import TYPES
from tests.support.engine import largest_error, load_decoder, tiny_config, torch_backend
from tests.support.gguf_files import TEMPLATE, TOKENS, quantized, save_gguf
from tests.support.paths import TOLERANCE, errors_by_path, native_backend
from tests.unit.models.test_generic import plan_of

long = pytest.mark.long

Q4_K_M = {"attn_v|ffn_down|^output": "Q6_K", "": "Q4_K"}
SMALL = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.15}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Each has its matrices' types, and the changes to its config.
MODELS = {
    "llama": (Q4_K_M, {"attention_bias": True}),
    "mixtral": ({"attn_k": "F16", "ffn_up": "Q3_K", "": "Q5_0"}, EXPERTS),
    "granite": (
        "BF16",
        {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    ),
    "qwen2": ({"attn_v": "Q5_K", "": "IQ4_XS"}, {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen3": ({"attn_q": "Q2_K", "ffn_gate": "Q4_0", "": "Q3_K"}, {"head_dim": 128}),
    "qwen3_moe": (Q4_K_M, {**EXPERTS, "moe_intermediate_size": 256, "norm_topk_prob": True}),
    "gemma3_text": (
        {"attn": "Q4_1", "ffn_down": "MXFP4", "": "Q5_1"},
        {
            "num_hidden_layers": 6,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 20,
            "rope_parameters": GEMMA_ROPE,
        },
    ),
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    file = tmp_path_factory.mktemp("gguf") / "small.gguf"
    save_gguf(file, "llama", **SMALL)
    return file


@pytest.mark.parametrize("type_name", [name for name, kind in TYPES.items() if kind.block_values > 1])
def test_each_type_has_the_packages_values_in_about_its_size(type_name):
    kind = gguf.GGMLQuantizationType[type_name]
    assert TYPES[type_name] == (kind.value, *gguf.GGML_QUANT_SIZES[kind])
    rows, values = quantized(np.random.default_rng(0).normal(size=(1056, 1024)).astype(np.float32), type_name)
    weight = read_blocks(torch.tensor(rows), type_name)
    ids = torch.tensor([0, 1055])
    for backend in (native_backend(), torch_backend()):
        matrix = backend.matrix(Projection(weight))
        torch.testing.assert_close(matrix.rows(ids), torch.tensor(values)[ids])
        assert tensor_bytes(matrix) == pytest.approx(weight.packed_bytes, rel=0.01)
    assert weight.packed_bytes < (1.23 if type_name == "Q2_K" else 1.08) * rows.nbytes
    torch.testing.assert_close(weight[5:, 300:700].dequantized(), torch.tensor(values)[5:, 300:700])


@pytest.mark.parametrize("model_type", [name if name == "llama" else pytest.param(name, marks=long) for name in MODELS])
def test_logits_equal_transformers_in_the_size_of_the_file(tmp_path, model_type):
    types, changes = MODELS[model_type]
    file = tmp_path / "model.gguf"
    model = save_gguf(file, model_type, types, **changes)
    errors = errors_by_path(file, model, two_ranks=True)
    assert max(errors.values()) < TOLERANCE, errors
    assert largest_error(load_decoder(file, torch_backend()), model, lengths=[40]) < TOLERANCE
    held = load_decoder(file, native_backend()).weight_bytes
    assert held == pytest.approx(file.stat().st_size, rel=0.15)
    assert plan_of(file).profile().weight_bytes == pytest.approx(held, rel=0.1)


def test_rows_that_stay_permuted_are_noticed(tmp_path, monkeypatch):
    model = save_gguf(tmp_path / "model.gguf", "llama", **SMALL)
    monkeypatch.setattr(gguf_checkpoint, "_INTERLEAVED_ROPE", ())
    assert largest_error(load_decoder(tmp_path / "model.gguf", native_backend()), model, lengths=[40]) > 50 * TOLERANCE


@pytest.mark.parametrize(("original", "rope_type"), [(8192, "llama3"), (64, "longrope")])
def test_rope_freqs_give_llama_3s_scaling(tmp_path, original, rope_type):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    changes = {**SMALL, "max_position_embeddings": 16384}
    changes["rope_parameters"] = {**rope, "original_max_position_embeddings": original}
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](tiny_config("llama", **changes))
    divisors = 5e5 ** -(torch.arange(8) / 8) / scaled
    file = tmp_path / "model.gguf"
    model = save_gguf(file, "llama", tensors={"rope_freqs.weight": divisors.numpy()}, **changes)
    assert open_checkpoint(file).config.rope_parameters["rope_type"] == rope_type
    assert largest_error(load_decoder(file, native_backend()), model, lengths=[200]) < TOLERANCE
    save_gguf(file, "llama", **changes)
    assert largest_error(load_decoder(file, native_backend()), model, lengths=[200]) > 5 * TOLERANCE


def test_a_split_model_is_read_from_all_its_files(tmp_path):
    model = save_gguf(tmp_path / "model.gguf", "llama", split_tensors=12, **SMALL)
    first, second = sorted(tmp_path.iterdir())
    assert largest_error(load_decoder(first, native_backend()), model, lengths=[40]) < TOLERANCE
    second.unlink()
    with pytest.raises(DamagedCheckpointError, match=f"{second.name}.* is missing"):
        open_checkpoint(first)
    with pytest.raises(LoadError, match="part of a split model"):
        open_checkpoint(first.rename(tmp_path / "renamed.gguf"))


def test_the_tokenizer_the_template_and_the_end_tokens_come_from_the_metadata(small):
    checkpoint = open_checkpoint(small)
    card = ChatCardBuilder(checkpoint)("", 100)
    assert card.chat_template == TEMPLATE
    assert card.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = tokenizers.Tokenizer.from_str(card.tokenizer)
    assert tokenizer.get_vocab_size() == len(TOKENS)
    assert tokenizer.encode("<|im_start|>ab12").ids == [TOKENS.index(text) for text in ("<|im_start|>", "ab", "1", "2")]
    assert end_tokens(checkpoint) == {TOKENS.index("</s>"), TOKENS.index("<|im_end|>")}


@pytest.mark.parametrize(
    ("architecture", "prefix_space", "expected"),
    [
        ("llama", True, ["<s>", "▁ab", "▁b", "<0x21>"]),
        ("llama", False, ["<s>", "ab", "▁b", "<0x21>"]),
        ("gemma3", False, ["<s>", "ab", "▁b", "<0x21>"]),
    ],
)
def test_a_sentencepiece_vocabulary_has_its_prefix_space_and_its_first_token(
    tmp_path, architecture, prefix_space, expected
):
    tokens = ["<unk>", "<s>", "</s>", "<0x21>", "ab", "▁b", "▁ab", "▁", "a", "b"]
    fields = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 6, *[1] * 6], "merges": None}
    fields |= {"scores": [-float(index) for index in range(10)], "add_space_prefix": prefix_space}
    fields |= {"bos_token_id": 1, "eos_token_id": 2}
    keys = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
    model_type = "gemma3_text" if architecture == "gemma3" else architecture
    save_gguf(tmp_path / "model.gguf", model_type, keys=keys, head_dim=16, **SMALL)
    tokenizer = load_tokenizer(open_checkpoint(tmp_path / "model.gguf"))
    ids = tokenizer.encode("ab b!")
    assert ids == [tokens.index(text) for text in expected]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "ab b!"


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ({"keys": {"general.architecture": "mamba"}}, 'architecture is "mamba"'),
        ({"keys": {"llama.pooling_type": 3}}, "sets llama.pooling_type to 3"),
        ({"keys": {"llama.attention.causal": False}}, "llama.attention.causal"),
        ({"keys": {"llama.rope.dimension_count": 8}}, "llama.rope.dimension_count"),
        ({"keys": {"llama.block_count": None}}, "lacks llama.block_count"),
        ({"keys": {"llama.block_count": 1 << 30}}, "not a whole language model"),
        ({"keys": {"llama.attention.head_count": [4, 2]}}, "llama.attention.head_count"),
        ({"keys": {"tokenizer.ggml.pre": "falcon"}}, 'pre-tokenizer "falcon"'),
        ({"keys": {"tokenizer.ggml.merges": ["no such"]}}, "tokenizer cannot be built"),
        ({"tensors": {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}}, "blk.0.attn_sinks.weight"),
        ({"tensors": {"blk.0.attn_q.bias": np.ones(64, np.int16)}}, "tensors in I16"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, contents, words):
    save_gguf(tmp_path / "model.gguf", "llama", **contents, **SMALL)
    with pytest.raises(LoadError, match=words):
        open_checkpoint(tmp_path / "model.gguf")


def test_a_folder_of_gguf_files_and_another_task_are_refused_with_the_way_out(small):
    with pytest.raises(LoadError, match=r"End the uri with one file, such as small\.gguf"):
        open_checkpoint(small.parent)
    with pytest.raises(LoadError, match="only for chat"):
        plan_of(small, task="embed")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[:500], "header does not end"),
        (lambda data: data[:-100], "does not lie inside it"),
        (lambda data: b"version https://git-lfs", "does not begin with a GGUF header"),
        (lambda data: data[:4] + data[4:8][::-1] + data[8:], "little-endian"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "header does not end"),
    ],
)
def test_a_damaged_file_is_named(small, tmp_path, damage, words):
    (tmp_path / "bad.gguf").write_bytes(damage(small.read_bytes()))
    with pytest.raises(DamagedCheckpointError, match=rf"bad\.gguf is damaged.*{words}"):
        open_checkpoint(tmp_path / "bad.gguf")


def test_the_fingerprint_tells_weights_apart_and_not_copies(small, tmp_path):
    (tmp_path / "copy.gguf").write_bytes(small.read_bytes())
    save_gguf(tmp_path / "other.gguf", "llama", **{**SMALL, "initializer_range": 0.2})
    assert open_checkpoint(tmp_path / "copy.gguf").fingerprint() == open_checkpoint(small).fingerprint()
    assert open_checkpoint(tmp_path / "other.gguf").fingerprint() != open_checkpoint(small).fingerprint()
