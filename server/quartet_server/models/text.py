"""Decoders that take text alone."""

from quartet_server.engine.decoder import Decoder
from quartet_server.kernels.backend import Backend
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.family import DecoderPart, Family, chat_card
from quartet_server.models.generic import GenericDecoder
from quartet_server.models.llama import LlamaDecoder, is_llama_shaped


def _decoder(checkpoint: Checkpoint, backend: Backend) -> Decoder:
    config = checkpoint.config
    if is_llama_shaped(config) and "model.embed_tokens.weight" in checkpoint:
        return LlamaDecoder(checkpoint, config, backend, "model.", config.tie_word_embeddings)
    return GenericDecoder(checkpoint, backend)


FAMILY = Family(encoders={}, decoder=DecoderPart(("",), _decoder), card=chat_card)
