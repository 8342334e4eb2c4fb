"""Qwen2.5-VL and Qwen3-VL: a tower over whole images of any shape, whose rows keep their place in a grid (M-RoPE)."""

import math
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import Encoder, EncoderInputs, Tile, Unit
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.media.images import decode_image
from quartet_server.models.cards import ChatCard, load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.family import Family, Part
from quartet_server.models.llama import llama_part
from quartet_server.models.resizing import with_native_resizing
from quartet_server.models.sharding import working_sizes
from quartet_server.models.weights import Weights, with_encoder_attention
from quartet_server.wire.messages import Encode

LOW_DETAIL_PIXELS = 512 * 512
USUAL_PIXELS = 1024 * 1024  # an image takes one place in a batch for each of these

_TOWERS = ("visual.", "model.visual.", "thinker.visual.", "thinker.model.visual.")


class _Vision:
    def __init__(self, tower: Any, config: Any, weights: Weights) -> None:
        checkpoint, vision = weights.checkpoint, with_encoder_attention(config.vision_config)
        self._backend, self._token, self._merge = weights.backend, config.image_token_id, vision.spatial_merge_size
        self._usual_patches = USUAL_PIXELS // vision.patch_size**2
        self._tower = weights.module(lambda: tower(vision), checkpoint.prefix(*_TOWERS))
        self.weight_bytes = tensor_bytes(self._tower)
        self._images = with_native_resizing(Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder))
        self._marker = load_tokenizer(checkpoint).convert_ids_to_tokens(self._token)

    def prepare(self, request: Encode) -> EncoderInputs:
        limits = [request.max_pixels, LOW_DETAIL_PIXELS if request.detail == "low" else None]
        image = decode_image(request.data, min(filter(None, limits), default=None), 200, request.pixel_limit)
        inputs = self._images(image, input_data_format="channels_last", return_tensors="pt")
        piece = {"patches": inputs["pixel_values"], "grid": inputs["image_grid_thw"][0]}
        height, width = (side // self._merge for side in piece["grid"][1:].tolist())
        unit = Unit([piece], height * width, (height, width), math.ceil(len(piece["patches"]) / self._usual_patches))
        return EncoderInputs([unit], self._token, self._marker * unit.rows)

    def encode(self, pieces: list[Tile]) -> list[Tensor]:
        """Qwen3-VL's deepstack features follow the embedding in each row."""
        patches = torch.cat([piece["patches"] for piece in pieces]).to(self._backend.device, self._backend.dtype)
        output = self._tower(patches, torch.stack([piece["grid"] for piece in pieces]).to(self._backend.device))
        rows = torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)
        return list(rows.split([len(piece["patches"]) // self._merge**2 for piece in pieces]))


def vision_part(tower: Any, config: Any) -> Part[Encoder]:
    vision = config.vision_config
    patches = USUAL_PIXELS // vision.patch_size**2
    return Part(_TOWERS, working_sizes(vision.num_heads), partial(_Vision, tower, config), vision.hidden_size, patches)


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    if config.model_type == "qwen3_vl":
        tower, deepstack = transformers.Qwen3VLVisionModel, len(config.vision_config.deepstack_visual_indexes)
    else:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

        tower, deepstack = Qwen2_5_VisionTransformerPretrainedModel, 0
    decoder = llama_part(checkpoint, config, deepstack)
    return Family({Role.VISUAL: vision_part(tower, config)}, decoder, ChatCard(checkpoint, config.image_token_id))
