"""Idefics3 and SmolVLM: a SigLIP tower over square tiles, in front of a Llama."""

from torch import Tensor
from transformers import Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import EmbeddingTiles, EncoderInputs, Tile
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.media.images import decode_image
from quartet_server.models.blocks import fuse_encoder_layers
from quartet_server.models.cards import ChatCardBuilder, load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.family import Family, Part
from quartet_server.models.llama import llama_part
from quartet_server.models.resizing import with_native_resizing
from quartet_server.models.sharding import tensor_parallel_sizes
from quartet_server.models.weights import Weights, stack_tiles, with_encoder_attention
from quartet_server.wire.messages import Encode

_TOWER_PREFIX = "model.vision_model."
_CONNECTOR_PREFIX = "model.connector."


class Idefics3VisionEncoder:
    """The vision tower and its connector. A tile is one square of an image: its `pixels`, [3, side, side]."""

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

    def prepare(self, request: Encode) -> EncoderInputs:
        tiling = {"do_image_splitting": False} if request.detail == "low" else {}
        inputs = self._processor.image_processor(
            [[decode_image(request.data, request.max_pixels, limit=request.pixel_limit)]],
            input_data_format="channels_last",  # or an image three pixels high would be taken for its own channels
            return_row_col_info=True,
            return_tensors="pt",
            **tiling,
        )
        tiles = [{"pixels": pixels} for pixels in inputs["pixel_values"][0]]
        placeholder = self._processor.replace_image_token(inputs, 0)
        return EncoderInputs([EmbeddingTiles(tiles, len(tiles) * self._rows_per_tile)], self._image_token, placeholder)

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        hidden = self._tower(stack_tiles(tiles, "pixels", self._backend)).last_hidden_state
        return list(self._connector(hidden))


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
    return Family(
        encoders={Role.VISUAL: vision},
        decoder=llama_part(checkpoint, config),
        card=ChatCardBuilder(checkpoint, config.image_token_id),
    )
