"""Images on the general path: the encoder and the decoder together, against transformers' whole model."""

from importlib.util import find_spec

import pytest
import transformers
from msgspec.structs import replace

from quartet_server.contract.roles import Role
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.generic import decoder, image_trial, vision
from quartet_server.models.registry import family_of
from quartet_server.wire.errors import ServingError
from tests.support.engine import largest_error, load_decoder
from tests.support.families import load_encoder
from tests.support.image_paths import ImageAnswers, ImageQuestion, encode
from tests.support.paths import TOLERANCE, native_backend
from tests.support.shrinking import save_shrunk
from tests.support.vision import VISION_FAMILIES, save_vision_model
from tests.unit.models.test_generic import change_tensors

QUICK = ("gemma3", "qwen3_vl_moe")
PIXTRAL = VISION_FAMILIES["mistral3"] | {
    "like": "mistral3",
    "processor": {"patch_size": 28},
    "config": {"vision_config": {"model_type": "pixtral", "patch_size": 28}, "vision_feature_select_strategy": "full"},
}


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in VISION_FAMILIES]
)
def test_logits_equal_transformers_for_two_images(tmp_path, model_type):
    question = ImageQuestion(*save_vision_model(tmp_path, model_type))
    answers = ImageAnswers(tmp_path, question)
    refs = answers.refs
    assert answers.prompt == question.prompt
    assert answers.error(0) < TOLERANCE
    assert answers.error(1) < TOLERANCE
    assert answers.engine.events[1][0].cached
    assert bool(refs[0].two_way) == model_type.startswith("gemma")
    assert bool(refs[0].grid) == model_type.startswith("qwen")
    if refs[0].two_way or refs[0].grid:
        plain = [replace(ref, key="other", two_way=None, grid=None) for ref in refs]
        assert answers.error(2, plain) > 10 * TOLERANCE


@pytest.mark.long
def test_ernies_image_tokens_go_to_their_own_experts(tmp_path, monkeypatch):
    question = ImageQuestion(*save_vision_model(tmp_path, "ernie4_5_vl_moe"))
    assert ImageAnswers(tmp_path, question).error(0) < TOLERANCE
    monkeypatch.setattr(decoder, "_tokens_for_media_experts", lambda *_: [])
    assert ImageAnswers(tmp_path, question).error(0) > 10 * TOLERANCE


@pytest.mark.long
def test_granites_deepstack_features_go_to_the_layers_that_its_config_names(tmp_path, monkeypatch):
    question = ImageQuestion(*save_vision_model(tmp_path, "granite4_vision"))
    assert ImageAnswers(tmp_path, question).error(0) < TOLERANCE
    monkeypatch.setattr(decoder, "_deepstack_layers", lambda *_: [1, 0])
    assert ImageAnswers(tmp_path, question).error(0) > 10 * TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["ovis2", "ovis2_5"])
def test_the_tower_also_embeds_the_marks_around_an_image_or_else_it_is_refused(tmp_path, monkeypatch, model_type):
    question = ImageQuestion(*save_vision_model(tmp_path, model_type))
    assert ImageAnswers(tmp_path, question).error(0) < TOLERANCE
    monkeypatch.setattr(vision, "_marker_tokens", lambda _: [])
    encoder = load_encoder(tmp_path, Role.VISUAL, native_backend())
    with pytest.raises(ServingError, match="places this image"):
        encode(encoder, question.images[0])


@pytest.mark.long
@pytest.mark.parametrize(
    "changes", [{"config": {"text_config": {"model_type": "gemma"}}}, PIXTRAL], ids=["decoder", "tower"]
)
def test_a_llava_that_the_adapter_cannot_run_takes_the_generic_path(tmp_path, changes):
    question = ImageQuestion(*save_vision_model(tmp_path, "llava", **changes))
    assert issubclass(family_of(Checkpoint(tmp_path)).encoders[Role.VISUAL].load, vision.GenericVisionEncoder)
    assert ImageAnswers(tmp_path, question).error(0) < TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["idefics3", "smolvlm"])
def test_idefics3_runs_a_decoder_that_is_not_llama_shaped_on_the_generic_path(tmp_path, model_type):
    config = {"text_config": {"model_type": "granite", "embedding_multiplier": 3.0}}
    question = ImageQuestion(*save_vision_model(tmp_path, model_type, config=config))
    assert family_of(Checkpoint(tmp_path)).decoder.load is decoder.GenericDecoder
    assert ImageAnswers(tmp_path, question).error(0) < TOLERANCE


@pytest.mark.long
def test_a_model_whose_processor_treats_several_images_otherwise_is_served_for_text_and_says_so(tmp_path):
    save_vision_model(tmp_path, "llava_onevision")
    family = family_of(Checkpoint(tmp_path))
    assert not family.encoders
    assert "depend on the rest of the prompt" in family.decoder.notes[0]


def test_a_model_whose_images_have_other_positions_is_served_for_text_and_says_so(tmp_path, monkeypatch):
    save_vision_model(tmp_path, "qwen2_vl")
    grid_of = image_trial.grid_of
    monkeypatch.setattr(image_trial, "grid_of", lambda *arguments: grid_of(*arguments)[::-1])
    family = family_of(Checkpoint(tmp_path))
    assert not family.encoders
    assert "neither plain nor Qwen's M-RoPE" in family.decoder.notes[0]


def test_a_model_that_takes_images_without_a_tower_is_served_for_text_and_says_so(tmp_path):
    save_shrunk(tmp_path, transformers.FuyuConfig())
    assert "It takes no images" in family_of(Checkpoint(tmp_path)).decoder.notes[0]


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
