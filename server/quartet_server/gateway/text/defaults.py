"""A model's `defaults`, which fill in what a request does not say."""

import dataclasses

from msgspec.structs import replace

from quartet_server.contract.settings import RequestDefaults
from quartet_server.gateway.text.conversation import Conversation, GenerationOptions
from quartet_server.wire.messages import Card, Sampling

OWN_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize"}
)
"""The names that `chat_template_kwargs` may not set."""


def fault_in(defaults: RequestDefaults) -> str | None:
    """Says what is wrong with the template's variables, whose names the resource's schema cannot check."""
    name = min(OWN_VARIABLES & defaults.chat_template_kwargs.keys(), default=None)
    return name and f"Its defaults.chatTemplateKwargs cannot set `{name}`. Remove it."


def sampling_of(options: GenerationOptions, defaults: RequestDefaults, card: Card) -> Sampling:
    if defaults.sampling == "api":
        return options.sampling
    recommended = {name: value for name, value in card.recommended_sampling.items() if name in options.unsaid}
    return replace(options.sampling, **recommended)


def sampling_note(defaults: RequestDefaults, card: Card) -> str | None:
    """Tells the operator of a recommendation that requests do not get."""
    if defaults.sampling != "api" or not card.recommended_sampling:
        return None
    recommended = ", ".join(f"{name} {value:g}" for name, value in card.recommended_sampling.items())
    return f"Its checkpoint recommends {recommended}. To make that the default, set defaults.sampling to checkpoint."


def with_template_defaults(conversation: Conversation, defaults: RequestDefaults) -> Conversation:
    """Adds the model's template variables. What a request says of thinking counts first, in whichever field it is."""
    variables = dict(defaults.chat_template_kwargs)
    reasoning = conversation.reasoning
    if reasoning.effort:
        variables.pop("reasoning_effort", None)
    if reasoning.enabled is not None:
        variables.pop("enable_thinking", None)
        variables.pop("thinking", None)
    elif isinstance(variables.get("enable_thinking"), bool) and "thinking" not in conversation.template_variables:
        reasoning = dataclasses.replace(reasoning, enabled=variables["enable_thinking"])
    variables |= conversation.template_variables
    return dataclasses.replace(conversation, reasoning=reasoning, template_variables=variables)
