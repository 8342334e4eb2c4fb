"""What a family of models declares."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers

from quartet_server.contract.roles import Role
from quartet_server.engine.decoder import Decoder
from quartet_server.engine.encoding import Encoder
from quartet_server.kernels.backend import Backend
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.wire.messages import Card


@dataclass(frozen=True)
class EncoderPart:
    tensors: tuple[str, ...]
    """The prefixes of its tensors' names, from which its size is known before it is loaded."""
    load: Callable[[Checkpoint, Backend], Encoder]


@dataclass(frozen=True)
class DecoderPart:
    tensors: tuple[str, ...]
    load: Callable[[Checkpoint, Backend], Decoder]
    stages: tuple[Role, ...] = (Role.PREFILL, Role.DECODE)


@dataclass(frozen=True)
class Family:
    encoders: dict[Role, EncoderPart]
    decoder: DecoderPart
    card: Callable[[Checkpoint, str, int], Card]
    """From the checkpoint, its fingerprint and the context."""


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    return transformers.AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)


def end_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    ids = checkpoint.generation_config.eos_token_id
    return frozenset([ids] if isinstance(ids, int) else ids or ())


def chat_card(checkpoint: Checkpoint, fingerprint: str, context: int, image_token: int | None = None) -> Card:
    tokenizer = load_tokenizer(checkpoint)
    template = tokenizer.chat_template
    if image_token is not None and (processors := checkpoint.folder / "chat_template.json").is_file():
        template = json.loads(processors.read_bytes())["chat_template"]
    return Card(
        fingerprint,
        "chat",
        context,
        tokenizer.backend_tokenizer.to_str(),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        image_token=None if image_token is None else tokenizer.convert_ids_to_tokens(image_token),
    )
