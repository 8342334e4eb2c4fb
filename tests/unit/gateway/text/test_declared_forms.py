"""A checkpoint's `response_template` gives the form where its chat template shows none."""

import json

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from quartet_server.gateway.text.forms.learning import learn_form
from quartet_server.gateway.text.template import ChatTemplate
from tests.support.real_templates import SPECIAL_TOKENS
from tests.support.tools import TEMPLATES, TOOLS
from tests.unit.gateway.client_calls import ask
from tests.unit.gateway.text.test_tools import called, writing

BARE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"
KNOWN = {types[0]: declared for types, declared in _RESPONSE_TEMPLATE_FALLBACKS.items()}


def declaring(**calls):
    thought = {"open": "[PONDER]", "close": "[/PONDER]"}
    return {"start_anchor": "<|assistant|>", "fields": {"thinking": thought, "tool_calls": calls, "content": {}}}


def function(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


ANSWERS = {
    "JSON in tags": (
        KNOWN["qwen2"],
        '<think>Hm.</think><tool_call>\n{"name": "get_weather", "arguments": {"city": "Köln"}}\n</tool_call>',
    ),
    "tagged arguments": (
        KNOWN["qwen3_5"],
        "<think>Hm.</think><tool_call>\n<function=get_weather>\n<parameter=city>Köln</parameter></function></tool_call>",
    ),
    "bare keys": (
        KNOWN["gemma4"],
        '<|channel>thought\nHm.<channel|><|tool_call>call:get_weather{city:<|"|>Köln<|"|>}<tool_call|>',
    ),
    "a list with its own keys": (
        declaring(
            open="<|act|>", close="<|done|>", content="json", transform_each=True, transform=function("{do}", "{with}")
        ),
        '[PONDER]Hm.[/PONDER]<|act|>[{"do": "get_weather", "with": {"city": "Köln"}}]<|done|>',
    ),
    "Python": (
        declaring(
            open=["<|py|>", "<|python|>"],
            close_pattern=r"\s*<\|(?:done|over)\|>",
            content="python-call-list",
            transform_each=True,
            transform=function("{name}", "{arguments}"),
        ),
        "[PONDER]Hm.[/PONDER]<|py|>[get_weather(city='Köln')]<|done|>",
    ),
}


@pytest.mark.parametrize(("declared", "text"), ANSWERS.values(), ids=ANSWERS)
async def test_a_thought_and_a_call_are_read_as_transformers_reads_them(declared, text):
    expected = parse_response(text, declared, prefix="")
    async with writing(BARE, text, response_template=declared) as (gateway, worker):
        message = (await ask(gateway, tools=TOOLS)).choices[0].message
    assert called(message) == [
        (call["function"]["name"], call["function"]["arguments"]) for call in expected["tool_calls"]
    ]
    assert called(message) == [("get_weather", {"city": "Köln"})]
    assert (message.reasoning_content, message.content) == (
        expected.get("thinking") or expected["reasoning_content"],
        None,
    )
    assert json.dumps(TOOLS[0]["function"]["name"]) in worker.tokenizer.decode(
        worker.seen["generate"][0].generation.prompt
    )


@pytest.mark.parametrize(
    "declared",
    [
        KNOWN["qwen2"],
        "no object",
        {"fields": {"tool_calls": {"open": 7}}},
        declaring(open_pattern="(", content="json"),
        declaring(open_pattern="((a{999}){999}){999}", content="json"),
        declaring(open="<x>", content="json", content_args={"string_delims": 7}),
        declaring(open="<x>", content="kv-lines"),
    ],
)
def test_a_declared_form_that_agrees_or_cannot_be_followed_leaves_the_chat_templates(declared):
    template = ChatTemplate(TEMPLATES["hermes"], SPECIAL_TOKENS)
    own = learn_form(template, takes_parts=False).calls
    assert own
    assert learn_form(template, takes_parts=False, response_template=declared).calls == own
