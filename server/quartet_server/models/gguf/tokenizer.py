"""Writes the tokenizer, the chat templates and the end tokens in a GGUF file's metadata as transformers' files."""

import hashlib
import json
import os
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers
from transformers.integrations.gguf import gguf_tokenizer_mapping as mapping

from quartet_server.models.errors import LoadError

_TEMPLATE = "tokenizer.chat_template"
_CONTROL = 3  # a type of token
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

# A file only names how its text is split before the merges. transformers knows most names, and these are the others.
_SPLIT_AS_GPT2 = ("gpt-2",)
_SPLIT_AT_DIGITS_FIRST = ("smollm", "starcoder", "refact")
# What those names also stand for, and transformers leaves out.
_NORMALIZED = ("qwen2", "deepseek-r1-qwen")
_WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")

# A file has room for only a few end tokens, and often lacks the one that ends a turn. llama.cpp also goes by the text.
_END_TEXTS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<eos>")


def tokenizer_folder(metadata: Mapping[str, Any]) -> Path:
    """Returns a folder with the files. It is made once for each user of a machine, since that can take many seconds."""
    keys = {key: value for key, value in metadata.items() if key.startswith(("tokenizer.", "general.architecture"))}
    makers = transformers.__version__.encode() + Path(__file__).read_bytes()
    folder = _own_directory() / hashlib.sha256(makers + msgspec.msgpack.encode(keys)).hexdigest()[:32]
    names = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
    if not all((folder / name).is_file() for name in names):
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as unfinished:  # other ranks may be reading, or writing the same
            _write_files(keys, Path(unfinished))
            for name in names:
                Path(unfinished, name).replace(folder / name)
    return folder


def _own_directory() -> Path:
    directory = Path(tempfile.gettempdir(), f"quartet-gguf-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & stat.S_IWOTH:
        raise LoadError(f"{directory} is not this user's own folder. Remove it, or set TMPDIR to another place.")
    return directory


def _write_files(keys: Mapping[str, Any], folder: Path) -> None:
    _check_kind(keys)
    try:
        tokens = keys["tokenizer.ggml.tokens"]
        ids = {name: keys.get(f"tokenizer.ggml.{key}_token_id") for name, key in _SPECIAL_TOKENS.items()}
        special = {name: tokens[index] for name, index in ids.items() if index is not None and index < len(tokens)}
        tokenizer = _build(keys, special)
        end_tokens = _end_tokens(keys)
    except Exception as error:  # the tokenizers package raises nothing more specific
        raise LoadError(f"The GGUF file's tokenizer cannot be built ({error!r:.200}). Convert it again.") from error
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    templates = [
        {"name": key.removeprefix(_TEMPLATE)[1:] or "default", "template": template}
        for key, template in keys.items()
        if f"{key}.".startswith(f"{_TEMPLATE}.") and isinstance(template, str)
    ]
    settings = {"tokenizer_class": "TokenizersBackend", **special, "chat_template": templates or None}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_tokens}))


def _check_kind(keys: Mapping[str, Any]) -> None:
    """Refuses a tokenizer that would be built, and would then cut text otherwise than the model's own."""
    model = str(keys.get("tokenizer.ggml.model"))
    split = str(keys.get("tokenizer.ggml.pre"))
    is_known_split = split in (*mapping.GGUF_PRE_TOKENIZER_SPLITS, *_SPLIT_AS_GPT2, *_SPLIT_AT_DIGITS_FIRST)
    if not (model == "llama" or (model == "gpt2" and is_known_split)):
        raise LoadError(
            f'The GGUF file\'s tokenizer is "{model[:100]}" with the pre-tokenizer "{split[:100]}", which is not '
            "supported. Use the model's checkpoint in safetensors."
        )


def _build(keys: Mapping[str, Any], special: Mapping[str, str]) -> Any:
    renamed = mapping.GGUF_TOKENIZER_MAPPING["tokenizer"]
    fields = {name: keys[f"tokenizer.{key}"] for key, name in renamed.items() if f"tokenizer.{key}" in keys}
    backend, _ = mapping.convert_gguf_tokenizer(keys["general.architecture"], fields)
    is_sentencepiece = fields["tokenizer_type"] == "llama"
    split = None if is_sentencepiece else fields["pre_tokenizer_type"]
    if split in _SPLIT_AT_DIGITS_FIRST:
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    if split in _NORMALIZED:
        backend.normalizer = normalizers.NFC()
    if split in _WHOLE_WORDS_FIRST:
        backend.model.ignore_merges = True
    if isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace) and not fields.get("add_prefix_space", True):
        backend.pre_tokenizer.prepend_scheme = "never"
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    # transformers' classes add their own default special tokens, beyond the model's vocabulary, if it lacks them.
    description = json.loads(backend.to_str())
    description["added_tokens"] = [each for each in description["added_tokens"] if each["id"] < len(fields["tokens"])]
    description["post_processor"] = None
    return transformers.TokenizersBackend(
        tokenizer_object=type(backend).from_str(json.dumps(description)),
        add_bos_token=keys.get("tokenizer.ggml.add_bos_token", is_sentencepiece or split in _WHOLE_WORDS_FIRST),
        add_eos_token=keys.get("tokenizer.ggml.add_eos_token", False),
        **special,
    )


def _end_tokens(keys: Mapping[str, Any]) -> list[int]:
    named = (keys.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    typed = zip(keys["tokenizer.ggml.tokens"], keys.get("tokenizer.ggml.token_type", ()), strict=False)
    by_text = (index for index, (text, kind) in enumerate(typed) if kind == _CONTROL and text in _END_TEXTS)
    return sorted({int(index) for index in (*named, *by_text) if index is not None})
