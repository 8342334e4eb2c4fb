"""Builds transformers' model of a config, with no memory behind its weights."""

import copy
from typing import Any

import torch
import transformers
from torch import nn

from quartet_server.models.errors import LoadError
from quartet_server.models.generic.paged import PAGED_ATTENTION


def build_skeleton(config: Any, *, paged: bool = True) -> Any:
    """Returns the model with its weights on the meta device. The buffers that it computes itself are real.

    Unless it is `paged`, all of it has transformers' own attention and masks.
    """
    config = copy.deepcopy(config)
    try:
        model = _build(config, paged)
    except ImportError:  # a tower needs a package that the image lacks, and the language model does not
        if config.get_text_config() is config:
            raise
        model = _build(config.get_text_config(), paged)
    for name, buffer in model.named_non_persistent_buffers():
        path, _, buffer_name = name.rpartition(".")
        setattr(model.get_submodule(path), buffer_name, torch.empty_like(buffer, device="cpu"))
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.is_meta:  # some ways to make a tensor ignore the default device
                setattr(module, name, nn.Parameter(parameter.to("meta"), requires_grad=False))
            getattr(module, name)._is_hf_initialized = True
    model.initialize_weights()  # which is also how transformers fills such buffers
    return model.eval().requires_grad_(False)


def _build(config: Any, paged: bool) -> Any:
    text_config = config.get_text_config()
    config._attn_implementation = PAGED_ATTENTION if paged else None
    for name in config.sub_configs if paged and config is not text_config else ():
        sub_config = getattr(config, name)
        if sub_config is not None and sub_config is not text_config:
            sub_config._attn_implementation = "eager"
    with torch.device("meta"):
        return _model_class(config)(config)


def _model_class(config: Any) -> Any:
    mappings = [
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    ]
    if getattr(config, "audio_token_id", None) is not None:  # some decoders that take sound are listed only there
        mappings.append(transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
    for mapping in mappings:
        if type(config) in mapping:
            return mapping[type(config)]
    raise LoadError(f"transformers has no model that generates text from a {type(config).__name__}.")


def language_model_of(model: Any) -> str | None:
    """Returns the name of the language model in a model that has towers, and otherwise None."""
    text_config = model.config.get_text_config()
    if text_config is model.config:
        return None
    for name, module in model.named_modules():
        if isinstance(module, transformers.PreTrainedModel) and module.config is text_config:
            return str(name)
    raise LoadError(f"{type(model).__name__} is not supported: it has no language model of its own.")


def text_modules_of(model: Any) -> list[str]:
    """Returns the names of the language model and of its output head, in a model that has towers."""
    head = model.get_output_embeddings()
    return [str(language_model_of(model)), *(name for name, module in model.named_modules() if module is head)]


def towers_of(model: Any) -> list[str]:
    """Returns the names of the modules that only media need."""
    return _beside(model, "", text_modules_of(model)) if language_model_of(model) else []


def _beside(module: nn.Module, prefix: str, needed: list[str]) -> list[str]:
    names = []
    for child_name, child in module.named_children():
        name = prefix + child_name
        if name in needed:
            continue
        holds_needed = any(path.startswith(f"{name}.") for path in needed)
        names += _beside(child, f"{name}.", needed) if holds_needed else [name]
    return names


def remove_modules(model: nn.Module, names: list[str]) -> None:
    for name in names:
        path, _, child_name = name.rpartition(".")
        setattr(model.get_submodule(path), child_name, None)
