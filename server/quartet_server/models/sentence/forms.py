"""Tells the gateway how sentence-transformers turns a text into a model's tokens."""

import json
from typing import Any

import jinja2

from quartet_server.models.cards import special_tokens
from quartet_server.models.errors import LoadError
from quartet_server.models.sentence.heads import CAUSAL_LOGITS
from quartet_server.models.sentence.static import MOST_TOKENS, StaticEmbedding
from quartet_server.models.sentence.transformer import Transformer
from quartet_server.wire.messages import InputForm, InputTemplate

# The values that are supported for each of `processing_kwargs`. None stands for any.
_TEXT_OPTIONS: dict[str, tuple[object, ...] | None] = {
    "max_length": None,
    "add_special_tokens": None,
    "padding": (True, "longest"),
    "truncation": (True, "longest_first"),
    **dict.fromkeys(("padding_side", "pad_to_multiple_of", "return_tensors", "logits_to_keep")),
}
_UNSUPPORTED_TEMPLATE_OPTIONS = ("continue_final_message", "chat_template", "tools", "documents")
# The library gives a template its texts as parts if it has any of these, unless the files say otherwise.
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")


def transformer_form(module: Transformer, tokenizer: Any, input_type: str, roles: tuple[str, ...]) -> InputForm:
    """Returns the form of one `input_type`. `roles` are those that a template gives to an input's texts."""
    groups = module.settings.get("processing_kwargs") or {}
    template_options = dict(groups.get("chat_template") or {})
    options = {**(groups.get("text") or {}), **(groups.get("common") or {})}
    options |= {name: template_options.pop(name) for name in _TEXT_OPTIONS if name in template_options}
    for name, value in options.items():
        if name not in _TEXT_OPTIONS or value not in (_TEXT_OPTIONS[name] or (value,)):
            raise LoadError(f"Its processing_kwargs set {name} to {json.dumps(value)}, which is not supported.")
    modality = (module.settings.get("modality_config") or {}).get("message")
    if not module.is_listed and len(roles) == 2 and tokenizer.chat_template:
        # A classifier often keeps its base model's template, and was not trained with it.
        is_language_model = module.backbone.feature == CAUSAL_LOGITS
        modality = (
            {} if is_language_model or _shows_each_role(tokenizer, _template(tokenizer, None, {}), roles) else None
        )
    if input_type:
        template_options.setdefault("task", input_type)
    template = None if modality is None else _template(tokenizer, modality.get("format"), template_options)
    if template and not _shows_each_role(tokenizer, template, roles):
        raise LoadError(
            f"Its chat template does not show the text of each of the roles {', '.join(roles)}, in which "
            "sentence-transformers gives it an input. Use a copy that has a template for them."
        )
    limit = options.get("max_length") or module.settings.get(f"{input_type}_length")
    return InputForm(
        context=module.within_positions(limit) if limit else module.context(tokenizer.model_max_length),
        special_tokens=options.get("add_special_tokens", True),
        token_types="token_type_ids" in tokenizer.model_input_names,
        cuts_start=tokenizer.truncation_side == "left",
        template=template,
    )


def static_form(module: StaticEmbedding) -> InputForm:
    truncation = module.tokenizer.truncation or {}
    context = min(truncation.get("max_length", MOST_TOKENS), MOST_TOKENS)
    return InputForm(context, special_tokens=False, cuts_start=truncation.get("direction") == "left")


def _template(tokenizer: Any, message_format: str | None, options: dict[str, Any]) -> InputTemplate:
    for name in filter(options.get, _UNSUPPORTED_TEMPLATE_OPTIONS):
        raise LoadError(f"Its processing_kwargs set {name} for the chat template, which is not supported.")
    templates = tokenizer.chat_template
    source = templates.get("default") if isinstance(templates, dict) else templates
    if not source:
        raise LoadError("Its Transformer module takes messages, but its tokenizer has no chat template.")
    has_signs = any(sign in source for sign in _SIGNS_OF_PARTS)
    keeps_ending = options.pop("restore_suffix", True)
    return InputTemplate(
        source=source,
        variables={**special_tokens(tokenizer), **options},
        takes_parts=message_format == "structured" or (message_format != "flat" and has_signs),
        keeps_ending=keeps_ending,
    )


def _shows_each_role(tokenizer: Any, template: InputTemplate, roles: tuple[str, ...]) -> bool:
    text_by_role = {role: f"{number}4096" for number, role in enumerate(roles, 1)}
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if template.takes_parts else text}
        for role, text in text_by_role.items()
    ]
    try:
        shown = tokenizer.apply_chat_template(messages, **template.variables | {"tokenize": False})
    except (jinja2.TemplateError, TypeError):
        return False
    return all(text in shown for text in text_by_role.values())
