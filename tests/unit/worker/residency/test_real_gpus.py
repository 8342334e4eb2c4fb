"""The KV pools that real models get on real GPUs, by the pods' own accounting."""

import pytest
import transformers

from tests.support.full_size import kv_tokens, save_hollow
from tests.support.media import MEDIA

H100_MIB = 81_559
L4_MIB = 23_034
FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
SHAPES = {
    "Qwen3-32B": ("qwen3", 40_960, (5120, 25_600, 64, 64, 151_936)),
    "Meta-Llama-3.1-8B": ("llama", 131_072, (4096, 14_336, 32, 32, 128_256)),
    "Meta-Llama-3.1-70B": ("llama", 131_072, (8192, 28_672, 80, 64, 128_256)),
}


def config_of(name, source):
    if source == "its shape":
        model_type, context, sizes = SHAPES[name]
        fields = dict(zip(FIELDS, sizes, strict=True), num_key_value_heads=8, head_dim=128)
        return transformers.AutoConfig.for_model(model_type, max_position_embeddings=context, **fields)
    folder = MEDIA.parent / "checkpoints/configs" / name
    if not folder.is_dir():
        pytest.skip(f"../shared/checkpoints/configs/{name} is not there")
    return transformers.AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize("source", ["its shape", "its config"])
@pytest.mark.parametrize(
    ("name", "gpu_mib", "ranks", "least_tokens"),
    [
        ("Qwen3-32B", H100_MIB, 1, 30_000),
        ("Meta-Llama-3.1-8B", L4_MIB, 1, 25_000),
        ("Meta-Llama-3.1-8B", H100_MIB, 1, 400_000),
        ("Meta-Llama-3.1-70B", H100_MIB, 2, 16_000),
    ],
)
def test_the_pool_fills_the_gpu_and_holds_twice_as_much_in_fp8(tmp_path, source, name, gpu_mib, ranks, least_tokens):
    save_hollow(tmp_path, config_of(name, source))
    tokens = kv_tokens(tmp_path, gpu_mib, ranks)
    in_fp8 = kv_tokens(tmp_path, gpu_mib, ranks, kv_cache_dtype="fp8")
    print(f"{name} on {ranks} x {gpu_mib} MiB: {tokens} tokens, and {in_fp8} in fp8")
    assert tokens >= least_tokens
    assert in_fp8 == pytest.approx(2 * tokens, abs=64)
