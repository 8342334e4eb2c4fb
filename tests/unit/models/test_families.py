"""Each family's logits against transformers', on a tiny checkpoint, on the native kernels and on the torch path."""

import dataclasses

import pytest
import torch
import transformers

from quartet_server.kernels.choice import select_backend
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.generic.decoder import GenericDecoder
from quartet_server.models.llama import LlamaDecoder
from quartet_server.models.registry import family_of
from tests.support.engine import TINY, largest_error, load_decoder, save_tiny, torch_backend
from tests.support.families import FUSED, GENERIC, check_whisper, save_family

TOLERANCE = 2e-3


@pytest.fixture(params=["native", "torch"])
def backend(request):
    return select_backend(torch.device("cpu"), None, torch.float32) if request.param == "native" else torch_backend()


@pytest.mark.parametrize("name", FUSED | GENERIC)
def test_logits_equal_transformers(tmp_path, name, backend):
    model = save_family(tmp_path, name)
    decoder = load_decoder(tmp_path, backend)
    assert type(decoder) is (LlamaDecoder if name in FUSED else GenericDecoder)
    assert decoder.cache_shape == family_of(Checkpoint(tmp_path)).decoder.cache_shape(1)
    assert largest_error(decoder, model) < TOLERANCE

    # The comparison must be able to fail: plant a fault that a weakly initialised model would hide.
    forward = decoder.forward
    decoder.forward = lambda step, pool: forward(dataclasses.replace(step, positions=step.positions * 0), pool)
    assert largest_error(decoder, model, lengths=[31]) > 10 * TOLERANCE


@pytest.mark.parametrize("name", ["qwen2", "gemma2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_checkpoint_is_summed_in_float32(tmp_path, name, dtype, backend):
    model = save_family(tmp_path, name, dtype=dtype)
    assert largest_error(load_decoder(tmp_path, backend), model, lengths=[40]) < TOLERANCE


def test_gemma3s_decoder_does_not_hold_its_vision_tower(tmp_path, backend):
    vision = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 2}
    _, changes = GENERIC["gemma3"]
    text = {**TINY, **changes}
    model = save_tiny(tmp_path, transformers.Gemma3Config(text_config=text, vision_config=vision))
    decoder = load_decoder(tmp_path, backend)
    assert largest_error(decoder, model, lengths=[40, 300]) < TOLERANCE
    assert decoder.weight_bytes < 4 * model.model.vision_tower.num_parameters()


def test_whisper_equals_transformers(tmp_path, backend):
    check_whisper(tmp_path, backend)
