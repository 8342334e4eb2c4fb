"""LLaVA: a CLIP or SigLIP tower over one square, in front of a Llama-shaped decoder.

With any other tower or decoder, it takes the generic path.
"""

import math

import torch
import transformers
from torch import Tensor
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import EmbeddingTiles, EncoderInputs, Tile
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.kernels.cpu.resizing import Planes
from quartet_server.media.image_plan import ImageNeeds, Size, resizing_bytes
from quartet_server.media.preparation import KeepGoing, Preparation
from quartet_server.models.cards import ChatCardBuilder, load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.families import text
from quartet_server.models.families.image_towers import FLOAT_PIXEL_BYTES, plan_image_inputs
from quartet_server.models.family import Family, Part
from quartet_server.models.llama import is_llama_shaped, llama_part
from quartet_server.models.resizing import with_native_resizing
from quartet_server.models.sharding import tensor_parallel_sizes
from quartet_server.models.weights import Weights, stack_tiles, with_encoder_attention
from quartet_server.wire.messages import Encode

_TOWER_PREFIXES = [f"{outer}vision_tower.{inner}" for outer in ("", "model.") for inner in ("vision_model.", "")]
_TOWER_MODULES = ("embeddings.", "pre_layrnorm.", "encoder.", "post_layernorm.")  # all but SigLIP's head
_PROJECTOR_PREFIXES = ["multi_modal_projector.", "model.multi_modal_projector."]
# The towers that this adapter runs, and how many class tokens each puts before the patches.
_CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}
_MAX_ASPECT_RATIO = 200  # the processor scales the short side up, which makes a thin image huge


class LlavaVisionEncoder:
    """The vision tower and its projector. A tile is a whole image: its `pixels`, [3, side, side]."""

    def __init__(self, weights: Weights) -> None:
        checkpoint = weights.checkpoint
        config = checkpoint.config
        vision_config = with_encoder_attention(config.vision_config)
        vision_config.vision_use_head = False  # SigLIP's pooled output is not used
        self._backend = weights.backend
        self._image_token = config.image_token_id
        self._tower = weights.load_module(
            lambda: transformers.AutoModel.from_config(vision_config), checkpoint.prefix(*_TOWER_PREFIXES)
        )
        self._projector = weights.load_module(
            lambda: LlavaMultiModalProjector(config), checkpoint.prefix(*_PROJECTOR_PREFIXES)
        )
        self.weight_bytes = tensor_bytes(self._tower, self._projector)
        self._image_processor = with_native_resizing(
            transformers.AutoImageProcessor.from_pretrained(checkpoint.folder, backend="pil", trust_remote_code=False)
        )
        self._tile_pixels = vision_config.image_size**2
        layers = config.vision_feature_layer
        self._feature_layers = [layers] if isinstance(layers, int) else layers
        self._skipped_rows = 1 if config.vision_feature_select_strategy == "default" else 0
        patches = (vision_config.image_size // vision_config.patch_size) ** 2
        self._rows = patches + _CLASS_TOKENS[vision_config.model_type] - self._skipped_rows
        self._placeholder = load_tokenizer(checkpoint).convert_ids_to_tokens(self._image_token) * self._rows

    def plan(self, request: Encode, most_bytes: int, keep_going: KeepGoing) -> Preparation[EncoderInputs]:
        needs = ImageNeeds(self._processor_bytes, request.max_pixels, _MAX_ASPECT_RATIO)
        return plan_image_inputs(request, needs, most_bytes, keep_going, self._process)

    def _processor_bytes(self, size: Size) -> int:
        """The processor may pad the image to a square. It then scales it, and cuts the tile from the middle."""
        processor = self._image_processor
        padded = (max(size), max(size)) if getattr(processor, "do_pad", False) else size
        padding_bytes = 3 * math.prod(padded) if padded != size else 0
        if processor.size.shortest_edge:
            width, height = (math.ceil(side * processor.size.shortest_edge / min(padded)) for side in padded)
        else:
            width = height = math.isqrt(self._tile_pixels)
        return padding_bytes + int(resizing_bytes(padded, (width, height)) + 4 * FLOAT_PIXEL_BYTES * self._tile_pixels)

    def _process(self, image: Planes) -> EncoderInputs:
        inputs = self._image_processor(image, input_data_format="channels_first", return_tensors="pt")
        tile = {"pixels": inputs["pixel_values"][0]}
        return EncoderInputs([EmbeddingTiles([tile], self._rows)], self._image_token, self._placeholder)

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        output = self._tower(stack_tiles(tiles, "pixels", self._backend), output_hidden_states=True)
        features = [output.hidden_states[layer][:, self._skipped_rows :] for layer in self._feature_layers]
        return list(self._projector(torch.cat(features, dim=-1)))


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    vision_config = config.vision_config
    if vision_config.model_type not in _CLASS_TOKENS or not is_llama_shaped(config.text_config):
        return text.family(checkpoint)
    patches = (vision_config.image_size // vision_config.patch_size) ** 2
    vision = Part(
        prefixes=(*(tower + name for tower in _TOWER_PREFIXES for name in _TOWER_MODULES), *_PROJECTOR_PREFIXES),
        tensor_parallel_sizes=tensor_parallel_sizes(vision_config.num_attention_heads),
        load=LlavaVisionEncoder,
        width=vision_config.hidden_size,
        working_rows=3
        * patches,  # a pass needs more memory than its patches suggest, since every layer's output is kept
    )
    return Family(
        encoders={Role.VISUAL: vision},
        decoder=llama_part(checkpoint, config),
        card=ChatCardBuilder(checkpoint, config.image_token_id),
    )
