"""The general path for images: the model's own processor and forward pass, stopped at its language model's door.

Whatever the model does to an image, the result is what it then hands to its language model: embeddings in the image's
places, positions, and masks. So those are taken from there. If the model hands over anything that Quartet's decoder
would not reproduce, the image is refused.
"""

import inspect
import math

import torch
from PIL import Image
from torch import Tensor

from quartet_server.engine.encoder import EmbeddingTiles, Encoder, EncoderInputs, Tile
from quartet_server.engine.generation.mrope import grid_positions
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.kernels.cpu.resizing import Planes
from quartet_server.media.image_files import invalid_image
from quartet_server.media.image_plan import ImageNeeds, Size
from quartet_server.media.preparation import KeepGoing, Preparation
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.families.image_towers import plan_image_inputs
from quartet_server.models.family import Part
from quartet_server.models.generic.processing import load_processor
from quartet_server.models.generic.skeleton import build_skeleton, language_model_of, remove_modules, text_modules_of
from quartet_server.models.generic.stored import StoredTensors
from quartet_server.models.generic.towers import audio_modules, given_to_language_model, load_towers
from quartet_server.models.weights import Weights
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode, MediaRef, TwoWay

_LOW_DETAIL_PIXELS = 512 * 512
_MAX_ASPECT_RATIO = 200
_SAMPLE_SIDE = 448
_USUAL_PATCHES = 4096

# What a processor holds, as an estimate: so many bytes for each pixel that it is given, and copies of what it makes.
_BYTES_PER_PIXEL = 16
_OUTPUT_COPIES = 4
_MOST_TILES = 13
"""One that cuts an image into tiles is taken to make at most this many times what it makes of a small image."""

_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_KNOWN_ARGUMENTS = {
    *("input_ids", "attention_mask", "per_layer_inputs", "cache", "use_cache", "labels", "logits_to_keep", "kwargs"),
    *("inputs_embeds", "position_ids", "visual_pos_masks", "deepstack_visual_embeds"),
}
"""What a language model may take. The decoder gives it each of these as the whole model would."""


def vision_part(checkpoint: Checkpoint) -> tuple[Part[Encoder], int]:
    """Describes a model's vision encoder, and returns it with the token that its chat template writes for an image.

    Raises a `LoadError` with the reason, as a clause, if the model cannot take images.
    """
    model = build_skeleton(checkpoint.config, paged=False)
    language_model = language_model_of(model)
    if language_model is None:
        raise LoadError("its tower needs timm, or another package that the image lacks")
    arguments = set(inspect.signature(model.get_submodule(language_model).forward).parameters)
    if not arguments <= _KNOWN_ARGUMENTS or getattr(checkpoint.config, "image_token_id", None) is None:
        raise LoadError("its language model takes images in a way that Quartet lacks")
    processor = load_processor(checkpoint)
    tensors = StoredTensors(checkpoint, model)
    remove_modules(model, [*text_modules_of(model)[::-1], *audio_modules(model)])
    try:
        prefixes = tensors.prefixes_of(model.state_dict()) if checkpoint.knows_names else ("",)
    except LoadError as error:
        raise LoadError("the checkpoint lacks some of its tower's tensors") from error
    vision_config = checkpoint.config.vision_config
    width = getattr(vision_config, "embed_dim", None) or getattr(vision_config, "hidden_size", 1024)
    part: Part[Encoder] = Part(prefixes, [1], GenericVisionEncoder, width, working_rows=_USUAL_PATCHES)
    return part, processor.tokenizer.convert_tokens_to_ids(processor.image_token)


class GenericVisionEncoder:
    """A model without its language model's layers. A tile is all that the processor makes of one image."""

    def __init__(self, weights: Weights) -> None:
        checkpoint = weights.checkpoint
        self._backend = weights.backend
        self._image_token = checkpoint.config.image_token_id
        self._processor = load_processor(checkpoint)
        self._model = load_towers(weights)
        self.weight_bytes = tensor_bytes(self._model)
        self._has_grid = hasattr(self._model.base_model, "get_rope_index")
        self._merge_size = getattr(checkpoint.config.vision_config, "spatial_merge_size", 1)
        small, large = (self._inputs(Image.new("RGB", (side, side))) for side in (_SAMPLE_SIDE, 2 * _SAMPLE_SIDE))
        self._sample_bytes = [sum(tensor.nbytes for tensor in inputs.values()) for inputs in (small, large)]
        self._two_way = self._find_two_way_layers()

    def plan(self, request: Encode, most_bytes: int, keep_going: KeepGoing) -> Preparation[EncoderInputs]:
        max_pixels = request.max_pixels or None
        if request.detail == "low":
            max_pixels = min(max_pixels or _LOW_DETAIL_PIXELS, _LOW_DETAIL_PIXELS)
        needs = ImageNeeds(self._processor_bytes, max_pixels, _MAX_ASPECT_RATIO)
        return plan_image_inputs(request, needs, most_bytes, keep_going, self._process)

    def _processor_bytes(self, size: Size) -> int:
        """What a processor makes either grows with the image, or has a bound."""
        small, large = self._sample_bytes
        made = _MOST_TILES * small if large > small else small
        if large > 3 * small:
            made = max(made, large * math.prod(size) // (2 * _SAMPLE_SIDE) ** 2)
        return _BYTES_PER_PIXEL * math.prod(size) + _OUTPUT_COPIES * made

    def _inputs(self, image: Image.Image, text: str = "") -> Tile:
        processor = self._processor
        options = {"add_special_tokens": False, "padding": False, "return_tensors": "pt"}
        inputs = processor(text=[processor.image_token + text], images=[image], **options)
        return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}

    def _process(self, planes: Planes) -> EncoderInputs:
        try:
            tile = self._inputs(Image.fromarray(planes.transpose(1, 2, 0)))
        except ValueError as error:
            raise invalid_image(f"The model's processor refuses the image: {error}") from error
        ids = tile["input_ids"][0]
        rows = int((ids == self._image_token).sum())
        unit = EmbeddingTiles([tile], rows, self._grid(tile), math.ceil(rows / _USUAL_PATCHES), self._two_way)
        return EncoderInputs([unit], self._image_token, self._processor.tokenizer.decode(ids))

    def _grid(self, tile: Tile) -> tuple[int, int] | None:
        if not (self._has_grid and "image_grid_thw" in tile):
            return None
        _, height, width = tile["image_grid_thw"][0].tolist()
        return height // self._merge_size, width // self._merge_size

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        return [self._encode(tile) for tile in tiles]

    def _encode(self, tile: Tile) -> Tensor:
        """Returns [rows, width * (1 + deepstack)]: Qwen3-VL's deepstack features extend each row."""
        given = given_to_language_model(self._model, tile, self._backend)
        rows = (tile["input_ids"][0] == self._image_token).nonzero()[:, 0].tolist()
        if given.get("inputs_embeds") is None or not self._has_our_positions(given.get("position_ids"), tile, rows):
            raise ServingError(400, "The model places an image in its prompt in a way that Quartet lacks.")
        features = [given["inputs_embeds"][0, rows], *(given.get("deepstack_visual_embeds") or ())]
        return torch.cat([feature.to(self._backend.dtype) for feature in features], dim=1)

    def _has_our_positions(self, positions: Tensor | None, tile: Tile, rows: list[int]) -> bool:
        length = tile["input_ids"].shape[1]
        grid = self._grid(tile)
        if positions is None:
            return grid is None
        if grid is not None and math.prod(grid) != len(rows):
            return False
        ours = grid_positions(length, [MediaRef("", len(rows), grid=grid)], [rows])
        expected = torch.arange(length)[None] if ours is None else torch.from_numpy(ours[:, :length])
        return torch.equal(positions.reshape(-1, length)[-len(expected) :].cpu().long(), expected)

    def _find_two_way_layers(self) -> TwoWay | None:
        """Tells, from the masks that the model makes for an image's tokens, which layers let them see each other."""
        sample = self._inputs(Image.new("RGB", (_SAMPLE_SIDE, _SAMPLE_SIDE)), " and a few words")
        tokens = {name: sample[name] for name in _TOKEN_INPUTS if name in sample}
        ids = tokens["input_ids"]
        tokens["position_ids"] = torch.arange(ids.shape[1])[None]
        given = given_to_language_model(self._model, tokens, self._backend)
        masks = given.get("attention_mask")
        first = int((ids[0] == self._image_token).nonzero()[0])
        by_type = masks if isinstance(masks, dict) else {"full_attention": masks}
        last = ids.shape[1] - 1
        if any(_sees(mask, last - 1, last) for mask in by_type.values()):
            raise LoadError(f"{type(self._model).__name__} is not supported: the text of its prompt attends both ways.")
        two_way_types = {name for name, mask in by_type.items() if _sees(mask, first, first + 1)}
        if not two_way_types:
            return None
        return "all" if "full_attention" in two_way_types else "windowed"


def _sees(mask: Tensor | None, position: int, token: int) -> bool:
    """Reads one of transformers' masks, which is of booleans, or is added to the scores."""
    if mask is None or mask.ndim != 4 or token >= mask.shape[3]:
        return False
    entry = mask[0, 0, position, token]
    return bool(entry if mask.dtype == torch.bool else entry == 0)
