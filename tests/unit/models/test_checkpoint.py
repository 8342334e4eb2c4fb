"""Reading checkpoints, and refusing those that cannot be served."""

import json

import pytest
import safetensors.torch
import torch
import transformers

from quartet_server.kernels.choice import select_backend
from quartet_server.models.cards import end_tokens
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from tests.support.engine import largest_error, load_decoder, save_tiny, tiny_config, torch_backend
from tests.support.zoo import IDS, save_text


@pytest.fixture
def model(tmp_path):
    return save_tiny(tmp_path, tiny_config("llama"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    edit(tensors)
    (folder / "model.safetensors").unlink()  # transformers may still have the old file mapped
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def edit_bytes(folder, change):
    data = change((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "no model.safetensors"),
        (lambda folder: edit_bytes(folder, lambda data: data[:-100]), "not fully copied"),
        (lambda folder: edit_bytes(folder, lambda data: b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda folder: edit_config(folder, intermediate_size=80), r"gate_proj.weight is \(72, 48\), but config"),
        (
            lambda folder: edit_weights(folder, lambda tensors: tensors.pop("model.norm.weight")),
            "no tensor model.norm.weight",
        ),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "hqq"}), "quantised"),
        (lambda folder: edit_config(folder, architectures=["LlamaForTokenClassification"]), "is not supported"),
    ],
)
def test_a_checkpoint_that_cannot_be_used_says_why(tmp_path, model, spoil, message):
    spoil(tmp_path)
    with pytest.raises(LoadError, match=message):
        load_decoder(tmp_path, torch_backend())


def test_a_decoder_without_attention_backends_is_refused(tmp_path):
    save_tiny(tmp_path, transformers.BloomConfig(vocab_size=50, hidden_size=16, n_layer=1))
    with pytest.raises(LoadError, match="not supported"):
        load_decoder(tmp_path, torch_backend())


def test_a_sharded_checkpoint_loads(tmp_path, model):
    sharded = tmp_path / "sharded"
    model.save_pretrained(sharded, max_shard_size="50KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert largest_error(load_decoder(sharded, torch_backend()), model, lengths=[20]) < 2e-3


def test_a_file_that_is_not_aligned_is_read_in_place_and_loads(tmp_path, model):
    def lengthen_header(data):
        end = 8 + int.from_bytes(data[:8], "little")
        return (end - 8 + 2).to_bytes(8, "little") + data[8:end] + b"  " + data[end:]

    edit_bytes(tmp_path, lengthen_header)
    norm = Checkpoint(tmp_path).tensor("model.norm.weight", model.config.hidden_size)
    assert norm.data_ptr() % norm.itemsize == 2  # a copy would be aligned, and no prediction covers one of every tensor
    for backend in (torch_backend(), select_backend(torch.device("cpu"), None, torch.float32)):
        assert largest_error(load_decoder(tmp_path, backend), model, lengths=[20]) < 2e-3


def test_a_stored_head_is_used_as_transformers_uses_it_whatever_the_config_says(tmp_path, model):
    edit_config(tmp_path, tie_word_embeddings=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert largest_error(load_decoder(tmp_path, torch_backend()), model, lengths=[20]) < 2e-3


def test_a_fine_tune_has_its_own_fingerprint(tmp_path, model):
    before = Checkpoint(tmp_path).fingerprint()
    edit_weights(tmp_path, lambda tensors: None)
    assert Checkpoint(tmp_path).fingerprint() == before
    edit_weights(tmp_path, lambda tensors: tensors["model.layers.1.self_attn.v_proj.weight"].mul_(1.01))
    assert Checkpoint(tmp_path).fingerprint() != before


def test_an_answer_ends_at_the_tokenizers_end_token_too(tmp_path):
    save_text(tmp_path, "llama", eos_token_id=7)
    assert end_tokens(Checkpoint(tmp_path)) == {7}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, eos_token="<|im_end|>")
    tokenizer.save_pretrained(tmp_path)
    assert end_tokens(Checkpoint(tmp_path)) == {7, IDS["<|im_end|>"]}


def test_weights_with_an_adapter_beside_them_are_refused(tmp_path):
    save_text(tmp_path, "llama")
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(LoadError, match="merge_and_unload"):
        Checkpoint(tmp_path)
