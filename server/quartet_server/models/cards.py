"""A checkpoint's tokenizer, chat template and end tokens."""

import json
from dataclasses import dataclass
from typing import Any

import transformers

from quartet_server.models.checkpoint import Checkpoint
from quartet_server.wire.messages import Card


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    folder = checkpoint.folder
    if (tekken := folder / "tekken.json").is_file() and not (folder / "tokenizer.json").is_file():
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer  # imports mistral-common

        return convert_tekken_tokenizer(str(tekken))
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)


def end_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    if (ids := checkpoint.generation_config.eos_token_id) is None:
        ids = load_tokenizer(checkpoint).eos_token_id
    return frozenset([ids] if isinstance(ids, int) else ids or ())


@dataclass(frozen=True)
class ChatCard:
    """Called with the fingerprint and the context, it gives the card."""

    checkpoint: Checkpoint
    image_token: int | None = None
    audio_token: int | None = None
    audio_part: str = "audio"
    template: str | None = None
    """The processor's own, for a checkpoint that has none in a file."""

    def __call__(self, fingerprint: str, context: int) -> Card:
        tokenizer, folder = load_tokenizer(self.checkpoint), self.checkpoint.folder
        template, first_token = tokenizer.chat_template, None
        if (self.image_token, self.audio_token) != (None, None):  # transformers then prompts through a processor
            if (legacy := folder / "chat_template.json").is_file():
                template = json.loads(legacy.read_bytes())["chat_template"]
            elif self.template and not (folder / "chat_template.jinja").is_file():
                template = self.template
            if tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]:
                first_token = tokenizer.bos_token_id
        image, audio = (
            None if token is None else tokenizer.convert_ids_to_tokens(token)
            for token in (self.image_token, self.audio_token)
        )
        return Card(
            fingerprint,
            "chat",
            context,
            tokenizer.backend_tokenizer.to_str(),
            chat_template=template.get("default") if isinstance(template, dict) else template,
            tool_template=template.get("tool_use") if isinstance(template, dict) else None,
            special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
            image_token=image,
            audio_token=audio,
            audio_part=self.audio_part,
            first_token=first_token,
        )
