"""Reads a checkpoint's tokenizer, chat template and end tokens, and puts them in the card that the gateway gets."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import transformers

from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.wire.messages import Card, Sampling

# The options of sampling that a checkpoint may recommend, each with the lowest and highest value that can be used.
_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_p": (1e-6, 1),
    "top_k": (0, 2**31 - 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """Returns transformers' fast tokenizer, converted from Mistral's `tekken.json` if there is no other."""
    folder = checkpoint.folder
    tekken = folder / "tekken.json"
    if tekken.is_file() and not (folder / "tokenizer.json").is_file():
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer  # imports mistral-common

        return convert_tekken_tokenizer(str(tekken))
    if (folder / "tokenizer.json").is_file():
        return _read_tokenizer(folder)
    return _convert_tokenizer(folder)


def _read_tokenizer(folder: Path) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)


def _convert_tokenizer(folder: Path) -> Any:
    """Returns the tokenizer that transformers builds from older files, such as vocab.txt, if it can."""
    missing = LoadError(
        "The checkpoint has no tokenizer.json, and no other file that the image can build one from. Add it: copy the "
        "base model's, or write one on your own machine with AutoTokenizer.from_pretrained(...).save_pretrained(...)."
    )
    try:
        tokenizer = _read_tokenizer(folder)
    except (ImportError, ValueError, TypeError, AttributeError) as error:
        raise missing from error
    # With no file at all, transformers makes a tokenizer that knows next to nothing but its special tokens.
    has_vocabulary = any((folder / name).is_file() for name in tokenizer.vocab_files_names.values())
    if not (has_vocabulary and hasattr(tokenizer, "backend_tokenizer")):
        raise missing
    return tokenizer


def end_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    """Returns the ids that end an answer: the generation config's and the tokenizer's.

    A fine-tune often ends its turns with the tokenizer's end token, and keeps its base model's generation config.
    """
    ids = checkpoint.generation_config.eos_token_id
    if ids is None:
        ids = load_tokenizer(checkpoint).eos_token_id
    return frozenset([ids] if isinstance(ids, int) else ids or ()) | _added_end_tokens(checkpoint.folder)


class _AddedToken(msgspec.Struct):
    content: str
    id: int = -1


class _TokenizerFile(msgspec.Struct):
    """What is read of tokenizer.json or of its config. Building the tokenizer would take a load far longer."""

    added_tokens: list[_AddedToken] = []
    eos_token: str | _AddedToken | None = None


def _added_end_tokens(folder: Path) -> set[int]:
    files = [folder / "tokenizer_config.json", folder / "tokenizer.json"]
    if not all(file.is_file() for file in files):
        return set()
    config = msgspec.convert(json.loads(files[0].read_bytes()), _TokenizerFile)  # it may have Python's `Infinity`
    tokenizer = msgspec.json.decode(files[1].read_bytes(), type=_TokenizerFile)
    text = config.eos_token.content if isinstance(config.eos_token, _AddedToken) else config.eos_token
    return {token.id for token in tokenizer.added_tokens if token.content == text}


def recommended_sampling(folder: Path) -> dict[str, int | float]:
    """Returns how the sampling of generation_config.json differs from the API's. What the file leaves out does not."""
    file = folder / "generation_config.json"
    config = json.loads(file.read_bytes()) if file.is_file() else {}
    if config.get("do_sample") is False:
        config = {"temperature": 0, "repetition_penalty": config.get("repetition_penalty")}
    recommended = {}
    for name, (lowest, highest) in _SAMPLING_RANGES.items():
        value = config.get(name)
        default = getattr(Sampling(), name)
        if isinstance(value, int | float) and lowest <= value <= highest and value != default:
            recommended[name] = type(default)(value)
    return recommended


def special_tokens(tokenizer: Any) -> dict[str, str]:
    """Returns the tokens that a chat template may use by name, such as `bos_token`."""
    return {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}


@dataclass(frozen=True)
class ChatCardBuilder:
    """Builds a chat model's card, when called with the model's fingerprint and context length."""

    checkpoint: Checkpoint
    image_token: int | None = None
    audio_token: int | None = None
    audio_part: str = "audio"
    """The `type` by which the chat template knows a recording among a message's parts."""
    processor_template: str | None = None
    """The processor's built-in chat template, for a checkpoint that has none in a file."""

    def __call__(self, fingerprint: str, context: int) -> Card:
        tokenizer = load_tokenizer(self.checkpoint)
        template = tokenizer.chat_template
        first_token = None
        if self.image_token is not None or self.audio_token is not None:
            # transformers prompts such a model through its processor, which looks elsewhere for the template,
            # and lets the tokenizer put its BOS token first.
            template = self._template_of_processor(template)
            if tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]:
                first_token = tokenizer.bos_token_id
        templates = template if isinstance(template, dict) else {"default": template}
        return Card(
            fingerprint,
            "chat",
            context,
            tokenizer.backend_tokenizer.to_str(),
            chat_template=templates.get("default"),
            tool_template=templates.get("tool_use"),
            special_tokens=special_tokens(tokenizer),
            image_token=_token_text(tokenizer, self.image_token),
            audio_token=_token_text(tokenizer, self.audio_token),
            audio_part=self.audio_part,
            first_token=first_token,
            response_template=getattr(tokenizer, "response_template", None),
            recommended_sampling=recommended_sampling(self.checkpoint.folder),
        )

    def _template_of_processor(self, tokenizer_template: Any) -> Any:
        legacy_file = self.checkpoint.folder / "chat_template.json"
        if legacy_file.is_file():
            return json.loads(legacy_file.read_bytes())["chat_template"]
        if self.processor_template and not (self.checkpoint.folder / "chat_template.jinja").is_file():
            return self.processor_template
        return tokenizer_template


def _token_text(tokenizer: Any, token: int | None) -> str | None:
    return None if token is None else tokenizer.convert_ids_to_tokens(token)
