"""Qwen2.5-VL and Qwen3-VL: a tower over whole images of any shape, whose rows keep their place in a grid (M-RoPE)."""

import math
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import EmbeddingTiles, Encoder, EncoderInputs, Tile
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.kernels.cpu.resizing import Planes
from quartet_server.media.image_plan import ImageNeeds, Size, resizing_bytes
from quartet_server.media.preparation import KeepGoing, Preparation
from quartet_server.models.cards import ChatCardBuilder, load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.families.image_towers import FLOAT_PIXEL_BYTES, most_pixels, plan_image_inputs
from quartet_server.models.family import Family, Part
from quartet_server.models.llama import llama_part
from quartet_server.models.resizing import with_native_resizing
from quartet_server.models.sharding import tensor_parallel_sizes
from quartet_server.models.video.encoder import with_video
from quartet_server.models.weights import Weights, with_encoder_attention
from quartet_server.wire.messages import Encode

_PIXELS_PER_PLACE = 1024 * 1024  # an image takes one place in a batch for each of these
_MAX_ASPECT_RATIO = 200  # transformers' processor raises an error beyond it

_TOWER_PREFIXES = ("visual.", "model.visual.", "thinker.visual.", "thinker.model.visual.")


class QwenVLVisionEncoder:
    """The vision tower of any of Qwen's families.

    A tile is a whole image: its `patches`, [patches, values in a patch], and their `grid` as (time, height, width).
    The tower merges each square of `spatial_merge_size` by `spatial_merge_size` patches into one embedding row.
    """

    two_way = None
    keeps_frames_apart = True

    def __init__(self, tower_class: Any, config: Any, weights: Weights) -> None:
        checkpoint = weights.checkpoint
        vision_config = with_encoder_attention(config.vision_config)
        self._backend = weights.backend
        self._image_token = config.image_token_id
        self._merge_size = vision_config.spatial_merge_size
        self._patches_per_place = _patches_per_place(vision_config)
        self._tower = weights.load_module(lambda: tower_class(vision_config), checkpoint.prefix(*_TOWER_PREFIXES))
        self.weight_bytes = tensor_bytes(self._tower)
        self._image_processor = with_native_resizing(Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder))
        self._image_token_text = load_tokenizer(checkpoint).convert_ids_to_tokens(self._image_token)

    def plan(self, request: Encode, most_bytes: int, keep_going: KeepGoing) -> Preparation[EncoderInputs]:
        needs = ImageNeeds(self._processor_bytes, most_pixels(request), _MAX_ASPECT_RATIO)
        return plan_image_inputs(request, needs, most_bytes, keep_going, self._process)

    def _processor_bytes(self, size: Size) -> int:
        """The processor holds the resized image as floats twice, and its patches, of several equal frames, too."""
        processor = self._image_processor
        multiple = processor.patch_size * processor.merge_size
        resized = smart_resize(*size, multiple, processor.size.shortest_edge, processor.size.longest_edge)
        float_copies = 2 + 2 * processor.temporal_patch_size
        return max(resizing_bytes(size, resized), int(float_copies * FLOAT_PIXEL_BYTES * math.prod(resized)))

    def _process(self, image: Planes) -> EncoderInputs:
        inputs = self._image_processor(image, input_data_format="channels_first", return_tensors="pt")
        tile = {"patches": inputs["pixel_values"], "grid": inputs["image_grid_thw"][0]}
        height, width = (side // self._merge_size for side in tile["grid"][1:].tolist())
        places = math.ceil(len(tile["patches"]) / self._patches_per_place)
        unit = EmbeddingTiles([tile], height * width, (height, width), places)
        return EncoderInputs([unit], self._image_token, self._image_token_text * unit.rows)

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        """Returns [rows, width * (1 + deepstack)] for each image: Qwen3-VL's deepstack features extend each row."""
        device = self._backend.device
        patches = torch.cat([tile["patches"] for tile in tiles]).to(device, self._backend.dtype)
        grids = torch.stack([tile["grid"] for tile in tiles]).to(device)
        output = self._tower(patches, grids)
        rows = torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)
        return list(rows.split([len(tile["patches"]) // self._merge_size**2 for tile in tiles]))

    def encode_frames(self, videos: list[tuple[Tile, Tensor]]) -> list[Tensor]:
        tiles = [{"patches": video["pixel_values_videos"], "grid": video["video_grid_thw"][0]} for video, _ in videos]
        return self.encode(tiles)


def _patches_per_place(vision_config: Any) -> int:
    return int(_PIXELS_PER_PLACE // vision_config.patch_size**2)


def qwen_vision_part(tower_class: Any, config: Any) -> Part[Encoder]:
    """Describes the vision encoder of a model whose tower is transformers' `tower_class`."""
    vision_config = config.vision_config
    return Part(
        prefixes=_TOWER_PREFIXES,
        tensor_parallel_sizes=tensor_parallel_sizes(vision_config.num_heads),
        load=partial(QwenVLVisionEncoder, tower_class, config),
        width=vision_config.hidden_size,
        working_rows=_patches_per_place(vision_config),
    )


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    if config.model_type == "qwen3_vl":
        tower_class = transformers.Qwen3VLVisionModel
        deepstack = len(config.vision_config.deepstack_visual_indexes)
    else:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

        tower_class = Qwen2_5_VisionTransformerPretrainedModel
        deepstack = 0
    without_video = Family(
        decoder=llama_part(checkpoint, config, deepstack),
        encoders={Role.VISUAL: qwen_vision_part(tower_class, config)},
        card=ChatCardBuilder(checkpoint, config.image_token_id),
    )
    return with_video(without_video, checkpoint)
