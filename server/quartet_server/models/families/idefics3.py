"""Idefics3 and SmolVLM: a SigLIP tower over square tiles, in front of a Llama."""

from torch import Tensor
from transformers import Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import EncoderInputs, Tile, Unit
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.media.images import decode_image
from quartet_server.models.blocks import fuse_blocks
from quartet_server.models.cards import ChatCard, load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.family import Family, Part
from quartet_server.models.llama import llama_part
from quartet_server.models.resizing import with_native_resizing
from quartet_server.models.sharding import working_sizes
from quartet_server.models.weights import Weights, stacked, with_encoder_attention
from quartet_server.wire.messages import Encode

_TOWER, _CONNECTOR = "model.vision_model.", "model.connector."


class _Vision:
    def __init__(self, weights: Weights) -> None:
        checkpoint, config = weights.checkpoint, weights.checkpoint.config
        vision = with_encoder_attention(config.vision_config)
        self._backend, self._token = weights.backend, config.image_token_id
        self._tower = weights.module(lambda: Idefics3VisionTransformer(vision), _TOWER)
        self._connector = weights.module(lambda: Idefics3Connector(config), _CONNECTOR)
        self.weight_bytes = tensor_bytes(self._tower, self._connector)
        fuse_blocks(self._tower.encoder, vision.hidden_act, weights.backend)
        # Named, not found by AutoProcessor: with torchvision installed, that would resize differently.
        images = with_native_resizing(Idefics3ImageProcessorPil.from_pretrained(checkpoint.folder))
        self._tile_rows = (images.max_image_size["longest_edge"] // vision.patch_size // config.scale_factor) ** 2
        self._processor = Idefics3Processor(images, load_tokenizer(checkpoint), image_seq_len=self._tile_rows)

    def prepare(self, request: Encode) -> EncoderInputs:
        tiling = {"do_image_splitting": False} if request.detail == "low" else {}
        inputs = self._processor.image_processor(
            [[decode_image(request.data, request.max_pixels, limit=request.pixel_limit)]],
            input_data_format="channels_last",  # or an image three pixels high would be taken for its own channels
            return_row_col_info=True,
            return_tensors="pt",
            **tiling,
        )
        tiles = [{"pixels": tile} for tile in inputs["pixel_values"][0]]
        placeholder = self._processor.replace_image_token(inputs, 0)
        return EncoderInputs([Unit(tiles, len(tiles) * self._tile_rows)], self._token, placeholder)

    def encode(self, pieces: list[Tile]) -> list[Tensor]:
        return list(self._connector(self._tower(stacked(pieces, "pixels", self._backend)).last_hidden_state))


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    tower = config.vision_config
    patches = (tower.image_size // tower.patch_size) ** 2
    vision = Part((_TOWER, _CONNECTOR), working_sizes(tower.num_attention_heads), _Vision, tower.hidden_size, patches)
    return Family({Role.VISUAL: vision}, llama_part(checkpoint, config), ChatCard(checkpoint, config.image_token_id))
