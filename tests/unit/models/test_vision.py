"""Images on the general path: the encoder and the decoder together, against transformers' whole model."""

import io
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from PIL import Image

from quartet_server.contract.roles import Role
from quartet_server.engine.kvcache.transfer import pack_embedding
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.registry import family_of
from quartet_server.wire.messages import Encode, MediaRef
from tests.support.engine import Engine, generation, largest_error, load_decoder
from tests.support.families import load_encoder
from tests.support.paths import POOL_TOKENS, TOLERANCE, native_backend
from tests.support.shrinking import save_shrunk
from tests.support.vision import VISION_FAMILIES, save_vision_model
from tests.unit.models.test_generic import change_tensors

QUICK = ("gemma3", "qwen3_vl_moe")


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8))


@torch.inference_mode()
def encode(encoder, image):
    """Returns an image's placeholder, reference and embedding."""
    file = io.BytesIO()
    image.save(file, "PNG")
    inputs = encoder.plan(Encode("m", "f", "image", file.getvalue()), 1 << 30, lambda: None).run(lambda: None)
    (unit,) = inputs.units
    ref = MediaRef(str(image.size), unit.rows, inputs.token, unit.grid, two_way=unit.two_way)
    return inputs.placeholder, ref, pack_embedding(*encoder.encode(unit.tiles))


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in VISION_FAMILIES]
)
def test_logits_equal_transformers_for_two_images(tmp_path, model_type):
    model, processor = save_vision_model(tmp_path, model_type)
    images = [noise(150, 100), noise(90, 170)]
    encoder = load_encoder(tmp_path, Role.VISUAL, native_backend())
    placeholders, refs, embeddings = zip(*(encode(encoder, image) for image in images), strict=True)
    text = "Here is one, {}, and after some more words another: {}. Why?"
    inputs = processor(
        text=[text.format(*[processor.image_token] * 2)], images=images, padding=False, return_tensors="pt"
    )
    prompt = processor.tokenizer(text.format(*placeholders))["input_ids"]
    assert prompt == inputs["input_ids"][0].tolist()
    expected = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True).logits

    engine = Engine(load_decoder(tmp_path, native_backend()), POOL_TOKENS)

    def error(request_id, media):
        engine.start(request_id, generation(prompt, 3, media=media))
        engine.feed(request_id, [embeddings[index] for index in engine.events[request_id][0].wanted])
        engine.run()
        return (torch.stack(engine.logits[request_id]) - torch.cat(expected)).abs().max()

    assert error(0, list(refs)) < TOLERANCE
    assert error(1, list(refs)) < TOLERANCE
    assert engine.events[1][0].cached
    assert bool(refs[0].two_way) == model_type.startswith("gemma")
    assert bool(refs[0].grid) == model_type.startswith("qwen")
    if refs[0].two_way or refs[0].grid:
        assert error(2, [replace(ref, key="other", two_way=None, grid=None) for ref in refs]) > 10 * TOLERANCE


def test_a_vision_model_without_a_processor_is_served_for_text_and_says_so(tmp_path):
    save_vision_model(tmp_path, "gemma3")
    (tmp_path / "preprocessor_config.json").unlink()
    family = family_of(Checkpoint(tmp_path))
    assert not family.encoders
    assert family.decoder.notes == ["It takes no images, since no processor for images can be built from its files."]


@pytest.mark.long
@pytest.mark.skipif(bool(find_spec("timm")), reason="With timm, the tower can be built.")
def test_gemma_3n_whose_tower_needs_timm_is_served_for_text_and_says_so(tmp_path):
    model = save_shrunk(tmp_path, transformers.Gemma3nTextConfig())
    architectures = ["Gemma3nForConditionalGeneration"]
    transformers.Gemma3nConfig(text_config=model.config.to_dict(), architectures=architectures).save_pretrained(
        tmp_path
    )

    def move_into_the_whole_model(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)

    change_tensors(tmp_path, move_into_the_whole_model)
    assert "needs timm" in family_of(Checkpoint(tmp_path)).decoder.notes[0]
    assert largest_error(load_decoder(tmp_path, native_backend()), model, lengths=[70]) < TOLERANCE
