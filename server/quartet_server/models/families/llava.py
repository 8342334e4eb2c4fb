"""LLaVA: a CLIP or SigLIP tower over one square, in front of a Llama-shaped decoder."""

import torch
import transformers
from torch import Tensor
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import EncoderInputs, Tile, Unit
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.media.images import decode_image
from quartet_server.models.cards import ChatCard, load_tokenizer
from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.family import Family, Part
from quartet_server.models.llama import llama_part
from quartet_server.models.sharding import working_sizes
from quartet_server.models.weights import Weights, stacked, with_encoder_attention
from quartet_server.wire.messages import Encode

_TOWERS = [f"{outer}vision_tower.{inner}" for outer in ("", "model.") for inner in ("vision_model.", "")]
_PROJECTORS = ["multi_modal_projector.", "model.multi_modal_projector."]
_CLASS_ROWS = {"clip_vision_model": 1, "siglip_vision_model": 0}


class _Vision:
    def __init__(self, weights: Weights) -> None:
        checkpoint, config = weights.checkpoint, weights.checkpoint.config
        vision = with_encoder_attention(config.vision_config)
        vision.vision_use_head = False  # SigLIP's pooled output is not used
        self._backend, self._token = weights.backend, config.image_token_id
        self._tower = weights.module(lambda: transformers.AutoModel.from_config(vision), checkpoint.prefix(*_TOWERS))
        self._projector = weights.module(lambda: LlavaMultiModalProjector(config), checkpoint.prefix(*_PROJECTORS))
        self.weight_bytes = tensor_bytes(self._tower, self._projector)
        self._images = transformers.AutoImageProcessor.from_pretrained(
            checkpoint.folder, backend="pil", trust_remote_code=False
        )
        layers = config.vision_feature_layer
        self._layers = [layers] if isinstance(layers, int) else layers
        self._skipped = int(config.vision_feature_select_strategy == "default")
        self._rows = (vision.image_size // vision.patch_size) ** 2 + _CLASS_ROWS[vision.model_type] - self._skipped
        self._placeholder = load_tokenizer(checkpoint).convert_ids_to_tokens(self._token) * self._rows

    def prepare(self, request: Encode) -> EncoderInputs:
        image = decode_image(request.data, request.max_pixels, 200, request.pixel_limit)  # its short side is scaled up
        pixels = self._images(image, input_data_format="channels_last", return_tensors="pt")["pixel_values"][0]
        return EncoderInputs([Unit([{"pixels": pixels}], self._rows)], self._token, self._placeholder)

    def encode(self, pieces: list[Tile]) -> list[Tensor]:
        states = self._tower(stacked(pieces, "pixels", self._backend), output_hidden_states=True).hidden_states
        return list(self._projector(torch.cat([states[layer][:, self._skipped :] for layer in self._layers], dim=-1)))


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    if config.vision_config.model_type not in _CLASS_ROWS:
        raise LoadError(f"LLaVA with a {config.vision_config.model_type} tower is not supported.")
    tower = config.vision_config
    rows = 3 * (tower.image_size // tower.patch_size) ** 2  # every layer's output is kept
    vision = Part((*_TOWERS, *_PROJECTORS), working_sizes(tower.num_attention_heads), _Vision, tower.hidden_size, rows)
    return Family({Role.VISUAL: vision}, llama_part(checkpoint, config), ChatCard(checkpoint, config.image_token_id))
