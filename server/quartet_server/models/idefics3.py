"""Idefics3 and SmolVLM: a SigLIP tower over square tiles, in front of a Llama."""

from torch import Tensor
from transformers import Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from quartet_server.contract.roles import Role
from quartet_server.engine.decoder import Decoder
from quartet_server.engine.encoding import Inputs
from quartet_server.kernels.backend import Backend, tensor_bytes
from quartet_server.media.images import decode_image
from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.family import DecoderPart, EncoderPart, Family, chat_card, load_tokenizer
from quartet_server.models.llama import LlamaDecoder, is_llama_shaped
from quartet_server.models.modules import ENCODER_ATTENTION, load_module
from quartet_server.wire.messages import Card, Encode

_TOWER, _CONNECTOR, _TEXT = "model.vision_model.", "model.connector.", "model.text_model."


class _Vision:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        config, vision = checkpoint.config, checkpoint.config.vision_config
        vision._attn_implementation = ENCODER_ATTENTION
        self._backend = backend
        self._tower = load_module(lambda: Idefics3VisionTransformer(vision), checkpoint, _TOWER, backend)
        self._connector = load_module(lambda: Idefics3Connector(config), checkpoint, _CONNECTOR, backend)
        self.weight_bytes = tensor_bytes(self._tower, self._connector)
        # Named, not found by AutoProcessor: with torchvision installed, that would resize differently.
        images = Idefics3ImageProcessorPil.from_pretrained(checkpoint.folder)
        rows_per_tile = (images.max_image_size["longest_edge"] // vision.patch_size // config.scale_factor) ** 2
        self._processor = Idefics3Processor(images, load_tokenizer(checkpoint), image_seq_len=rows_per_tile)

    def prepare(self, request: Encode) -> Inputs:
        tiling = {"do_image_splitting": False} if request.detail == "low" else {}
        inputs = self._processor.image_processor(
            [[decode_image(request.data)]],
            input_data_format="channels_last",  # or an image three pixels high would be taken for its own channels
            return_row_col_info=True,
            return_tensors="pt",
            **tiling,
        )
        return Inputs([list(inputs["pixel_values"][0])], self._processor.replace_image_token(inputs, 0))

    def encode(self, pieces: Tensor) -> Tensor:
        hidden = self._tower(pieces.to(self._backend.device, self._backend.dtype)).last_hidden_state
        embeddings: Tensor = self._connector(hidden)
        return embeddings


def _decoder(checkpoint: Checkpoint, backend: Backend) -> Decoder:
    config = checkpoint.config
    if not is_llama_shaped(config.text_config):
        raise LoadError(f"Idefics3 with a {config.text_config.model_type} text model is not supported.")
    decoder = LlamaDecoder(checkpoint, config.text_config, backend, _TEXT, config.tie_word_embeddings)
    decoder.media_token = config.image_token_id
    return decoder


def _card(checkpoint: Checkpoint, fingerprint: str, context: int) -> Card:
    return chat_card(checkpoint, fingerprint, context, checkpoint.config.image_token_id)


FAMILY = Family(
    encoders={Role.VISUAL: EncoderPart((_TOWER, _CONNECTOR), _Vision)},
    decoder=DecoderPart((_TEXT, "lm_head."), _decoder),
    card=_card,
)
