"""The general path for images: the model's own processor and forward pass, stopped at its language model's door.

Whatever the model does to an image, the result is what it then hands to its language model: embeddings in the image's
places, positions, and masks. So those are taken from there. If the model hands over anything that Quartet's decoder
would not reproduce, it is served for text alone.
"""

import inspect
import math
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from quartet_server.engine.encoder import EmbeddingTiles, Encoder, EncoderInputs, Tile
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.kernels.cpu.resizing import Planes
from quartet_server.media.image_files import invalid_image
from quartet_server.media.image_plan import ImageNeeds, Size
from quartet_server.media.preparation import KeepGoing, Preparation
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.families.image_towers import plan_image_inputs
from quartet_server.models.family import Part
from quartet_server.models.generic.image_trial import grid_of, try_images
from quartet_server.models.generic.processing import load_processor, process, template_token_of
from quartet_server.models.generic.skeleton import build_skeleton, language_model_of, remove_modules, text_modules_of
from quartet_server.models.generic.stand_ins import StandInBackend
from quartet_server.models.generic.stored import StoredTensors
from quartet_server.models.generic.towers import audio_modules, given_to_language_model, load_towers, stand_in_model
from quartet_server.models.weights import Weights
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode

_LOW_DETAIL_PIXELS = 512 * 512
_MAX_ASPECT_RATIO = 200
_SAMPLE_SIDE = 448
_USUAL_PATCHES = 4096

# What a processor holds, as an estimate: so many bytes for each pixel that it is given, and copies of what it makes.
_BYTES_PER_PIXEL = 16
_OUTPUT_COPIES = 4
_USUAL_MOST_TILES = 12
"""How many tiles a processor that does not say is taken to cut an image into, besides one of the whole."""

_UNKNOWN_PLACING = "The model places this image in its prompt in a way that Quartet lacks."
_KNOWN_ARGUMENTS = {
    *("input_ids", "attention_mask", "per_layer_inputs", "cache", "use_cache", "labels", "logits_to_keep", "kwargs"),
    *("inputs_embeds", "position_ids", "visual_pos_masks", "deepstack_visual_embeds"),
    *("vision_mask", "deepstack_features"),
    *("ple_input_ids", "moe_mm_token_type_ids"),
}
"""What a language model may take. The decoder gives it each of these as the whole model would."""


def is_made_for_images(config: Any) -> bool:
    """A few families, such as Fuyu, take images without a config for a tower."""
    if hasattr(config, "vision_config"):
        return config.vision_config is not None
    models = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return type(config) in models and "image" in models[type(config)].input_modalities


def vision_part(checkpoint: Checkpoint) -> tuple[Part[Encoder], int]:
    """Describes a model's vision encoder, and returns it with the token that its chat template writes for an image.

    Raises a `LoadError` with the reason, as a clause, if the model cannot take images.
    """
    if not hasattr(checkpoint.config, "vision_config"):
        raise LoadError("it has no vision tower, and Quartet lacks its own way to take them")
    model = build_skeleton(checkpoint.config, paged=False)
    language_model = language_model_of(model)
    if language_model is None:
        raise LoadError("its tower needs timm, or another package that the image lacks")
    arguments = set(inspect.signature(model.get_submodule(language_model).forward).parameters)
    if not arguments <= _KNOWN_ARGUMENTS or getattr(checkpoint.config, "image_token_id", None) is None:
        raise LoadError("its language model takes images in a way that Quartet lacks")
    processor = load_processor(checkpoint)
    try_images(stand_in_model(checkpoint.config), processor, StandInBackend())
    template_token = processor.tokenizer.get_vocab().get(template_token_of(processor))
    if template_token is None:
        raise LoadError(f"its tokenizer lacks {template_token_of(processor)}, which stands for one in a prompt")
    tensors = StoredTensors(checkpoint, model)
    remove_modules(model, [*text_modules_of(model)[::-1], *audio_modules(model)])
    try:
        prefixes = tensors.prefixes_of(model.state_dict()) if checkpoint.knows_names else ("",)
    except LoadError as error:
        raise LoadError("the checkpoint lacks some of its tower's tensors") from error
    vision_config = checkpoint.config.vision_config
    width = getattr(vision_config, "embed_dim", None) or getattr(vision_config, "hidden_size", 1024)
    part: Part[Encoder] = Part(prefixes, [1], GenericVisionEncoder, width, working_rows=_USUAL_PATCHES)
    return part, template_token


def _marker_tokens(config: Any) -> list[int]:
    """Returns the tokens around and among an image's, if their embeddings come from the tower too, as in Ovis."""
    if not getattr(config.vision_config, "num_visual_indicator_tokens", 0):
        return []
    listed = getattr(config, "visual_indicator_token_ids", None)
    return list(listed or (config.image_start_token_id, config.image_end_token_id))


def _bytes_of(tile: Tile) -> int:
    return sum(tensor.nbytes for tensor in tile.values())


class GenericVisionEncoder:
    """A model without its language model's layers. A tile is all that the processor makes of one image."""

    def __init__(self, weights: Weights) -> None:
        checkpoint = weights.checkpoint
        self._backend = weights.backend
        self._image_token = checkpoint.config.image_token_id
        self._row_tokens = torch.tensor([self._image_token, *_marker_tokens(checkpoint.config)])
        self._processor = load_processor(checkpoint)
        self._model = load_towers(weights)
        self.weight_bytes = tensor_bytes(self._model)
        small, large = (self._inputs(Image.new("RGB", (side, side))) for side in (_SAMPLE_SIDE, 2 * _SAMPLE_SIDE))
        self._sample_bytes = [_bytes_of(small), _bytes_of(large)]
        wide = self._inputs(Image.new("RGB", (4 * _SAMPLE_SIDE, _SAMPLE_SIDE)))
        self._output_varies = max(self._sample_bytes[1], _bytes_of(wide)) > self._sample_bytes[0]
        self._two_way = try_images(self._model, self._processor, self._backend)

    def plan(self, request: Encode, most_bytes: int, keep_going: KeepGoing) -> Preparation[EncoderInputs]:
        max_pixels = request.max_pixels or None
        if request.detail == "low":
            max_pixels = min(max_pixels or _LOW_DETAIL_PIXELS, _LOW_DETAIL_PIXELS)
        needs = ImageNeeds(self._processor_bytes, max_pixels, _MAX_ASPECT_RATIO)
        return plan_image_inputs(request, needs, most_bytes, keep_going, self._process)

    def _processor_bytes(self, size: Size) -> int:
        """What a processor makes either grows with the image, or has a bound."""
        small, large = self._sample_bytes
        images = self._processor.image_processor
        most_tiles = getattr(images, "max_patches", None) or _USUAL_MOST_TILES
        made = (most_tiles + 1) * small if self._output_varies else small
        if large > 3 * small:
            made = max(made, large * math.prod(size) // (2 * _SAMPLE_SIDE) ** 2)
        pixels = math.prod(size)
        target = dict(getattr(images, "size", None) or {})
        if target.keys() == {"shortest_edge"}:  # scaling the short side up makes a thin image huge, until it is cropped
            pixels += target["shortest_edge"] ** 2 * max(size) // min(size)
        return _BYTES_PER_PIXEL * pixels + _OUTPUT_COPIES * made

    def _inputs(self, image: Image.Image, text: str = "") -> Tile:
        return process(self._processor, template_token_of(self._processor) + text, [image])

    def _process(self, planes: Planes) -> EncoderInputs:
        try:
            tile = self._inputs(Image.fromarray(planes.transpose(1, 2, 0)))
        except ValueError as error:
            raise invalid_image(f"The model's processor refuses the image: {error}") from error
        ids = tile["input_ids"][0]
        is_row = torch.isin(ids, self._row_tokens)
        rows = int(is_row.sum())
        grid = self._grid(tile)
        if grid is not None and math.prod(grid) != rows:
            raise ServingError(400, _UNKNOWN_PLACING)
        unit = EmbeddingTiles([tile], rows, grid, math.ceil(rows / _USUAL_PATCHES), self._two_way)
        placeholder = self._processor.tokenizer.decode(ids.masked_fill(is_row, self._image_token))
        return EncoderInputs([unit], self._image_token, placeholder)

    def _grid(self, tile: Tile) -> tuple[int, int] | None:
        return grid_of(self._model, tile)

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        return [self._encode(tile) for tile in tiles]

    def _encode(self, tile: Tile) -> Tensor:
        """Returns [rows, width * (1 + deepstack)]: deepstack features extend each row, in their layers' order."""
        given = given_to_language_model(self._model, tile, self._backend)
        hidden = given["inputs_embeds"][0]
        is_row = torch.isin(tile["input_ids"][0], self._row_tokens).to(hidden.device)
        others = hidden[~is_row]
        if (others.amax(1) > others.amin(1)).any():  # all the numbers of a stand-in's embedding are the same
            raise ServingError(400, _UNKNOWN_PLACING)
        by_layer = given.get("deepstack_features") or dict(enumerate(given.get("deepstack_visual_embeds") or ()))
        features = [hidden[is_row], *(by_layer[layer] for layer in sorted(by_layer))]
        return torch.cat([feature.to(self._backend.dtype) for feature in features], dim=1)
