"""Idefics3, SmolVLM and SmolVLM2: a SigLIP tower over square tiles, in front of a Llama or any other decoder."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer
from transformers.models.smolvlm import processing_smolvlm

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import EmbeddingTiles, EncoderInputs, Tile
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.kernels.cpu.resizing import Planes
from quartet_server.media.image_plan import ImageNeeds, Size, resizing_bytes
from quartet_server.media.preparation import KeepGoing, Preparation
from quartet_server.models.blocks import fuse_encoder_layers
from quartet_server.models.cards import ChatCardBuilder, load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.families.image_towers import FLOAT_PIXEL_BYTES, plan_image_inputs
from quartet_server.models.family import DecoderPart, Family, Part
from quartet_server.models.llama import is_llama_shaped, llama_part
from quartet_server.models.resizing import with_native_resizing
from quartet_server.models.sharding import tensor_parallel_sizes
from quartet_server.models.video.encoder import with_video
from quartet_server.models.video.number_words import number_words
from quartet_server.models.weights import Weights, stack_tiles, with_encoder_attention
from quartet_server.wire.messages import Encode

_TOWER_PREFIX = "model.vision_model."
_CONNECTOR_PREFIX = "model.connector."

# SmolVLM2's prompt spells out how many frames a video has. transformers would use a package that is under the LGPL.
vars(processing_smolvlm)["num2words"] = number_words


class Idefics3VisionEncoder:
    """The vision tower and its connector. A tile is one square of an image: its `pixels`, [3, side, side]."""

    two_way = None
    keeps_frames_apart = True

    def __init__(self, weights: Weights) -> None:
        checkpoint = weights.checkpoint
        config = checkpoint.config
        vision_config = with_encoder_attention(config.vision_config)
        self._backend = weights.backend
        self._image_token = config.image_token_id
        self._tower = weights.load_module(lambda: Idefics3VisionTransformer(vision_config), _TOWER_PREFIX)
        self._connector = weights.load_module(lambda: Idefics3Connector(config), _CONNECTOR_PREFIX)
        self.weight_bytes = tensor_bytes(self._tower, self._connector)
        fuse_encoder_layers(self._tower.encoder, vision_config.hidden_act, weights.backend)
        # The class is named here, since with torchvision installed AutoProcessor picks one that resizes differently.
        image_processor = with_native_resizing(Idefics3ImageProcessorPil.from_pretrained(checkpoint.folder))
        patches_per_side = image_processor.max_image_size["longest_edge"] // vision_config.patch_size
        self._rows_per_tile = (patches_per_side // config.scale_factor) ** 2
        self._processor = Idefics3Processor(
            image_processor, load_tokenizer(checkpoint), image_seq_len=self._rows_per_tile
        )

    def plan(self, request: Encode, most_bytes: int, keep_going: KeepGoing) -> Preparation[EncoderInputs]:
        split = request.detail != "low" and self._processor.image_processor.do_image_splitting
        needs = ImageNeeds(partial(self._processor_bytes, split), request.max_pixels)
        return plan_image_inputs(request, needs, most_bytes, keep_going, partial(self._process, split))

    def _processor_bytes(self, split: bool, size: Size) -> int:
        """The processor scales the image to a set length, stretches that to whole tiles, and adds a tile of it all."""
        processor = self._processor.image_processor
        side = processor.max_image_size["longest_edge"]
        scaled = size
        if processor.do_resize and processor.size.longest_edge:
            scaled = get_resize_output_image_size(np.empty((0, *size)), processor.size.longest_edge)
        elif processor.do_resize:
            scaled = (processor.size.width, processor.size.height)
        # The short side is stretched along with the long one before it is rounded up.
        stretch = math.ceil(max(scaled) / side) * side / max(scaled)
        across, down = (math.ceil(int(length * stretch) / side) or 1 for length in scaled) if split else (1, 1)
        stretching = 3 * math.prod(scaled) + resizing_bytes(scaled, (across * side, down * side))
        tile_pixels = side * side
        tiles = across * down + 1
        normalizing = tiles * tile_pixels * (3 + FLOAT_PIXEL_BYTES) + 3 * tile_pixels * FLOAT_PIXEL_BYTES
        return max(resizing_bytes(size, scaled), stretching, normalizing)

    def _process(self, split: bool, image: Planes) -> EncoderInputs:
        processor = self._processor.image_processor
        # The tiles are of one size, so they need no padding. They leave the processor as bytes, and become floats one
        # by one, since it would hold them all as floats several times over.
        inputs = processor(
            [[image]],
            input_data_format="channels_first",
            do_image_splitting=split,
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
            return_row_col_info=True,
        )
        tiles = []
        for tile in inputs["pixel_values"][0]:
            pixels = processor.rescale(tile, processor.rescale_factor) if processor.do_rescale else tile
            if processor.do_normalize:
                pixels = processor.normalize(pixels, processor.image_mean, processor.image_std)
            tiles.append({"pixels": torch.from_numpy(np.ascontiguousarray(pixels))})
        placeholder = self._processor.replace_image_token(inputs, 0)
        return EncoderInputs([EmbeddingTiles(tiles, len(tiles) * self._rows_per_tile)], self._image_token, placeholder)

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        hidden = self._tower(stack_tiles(tiles, "pixels", self._backend)).last_hidden_state
        return list(self._connector(hidden))

    def encode_frames(self, videos: list[tuple[Tile, Tensor]]) -> list[Tensor]:
        return self.encode([{"pixels": video["pixel_values"][0, 0]} for video, _ in videos])


def _decoder_part(checkpoint: Checkpoint) -> DecoderPart:
    if is_llama_shaped(checkpoint.config.text_config):
        return llama_part(checkpoint, checkpoint.config)
    from quartet_server.models.generic.decoder import generic_part  # a pod with only fused models is spared it

    return generic_part(checkpoint)


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    vision_config = config.vision_config
    vision = Part(
        prefixes=(_TOWER_PREFIX, _CONNECTOR_PREFIX),
        tensor_parallel_sizes=tensor_parallel_sizes(vision_config.num_attention_heads),
        load=Idefics3VisionEncoder,
        width=vision_config.hidden_size,
        working_rows=(vision_config.image_size // vision_config.patch_size) ** 2,
    )
    without_video = Family(
        encoders={Role.VISUAL: vision},
        decoder=_decoder_part(checkpoint),
        card=ChatCardBuilder(checkpoint, config.image_token_id),
    )
    return with_video(without_video, checkpoint, processing_smolvlm.DEFAULT_CHAT_TEMPLATE)
