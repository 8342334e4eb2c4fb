"""Schemas that would crash or occupy their compiler, through the real gateway."""

import asyncio

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.gateway.text import schema_check
from quartet_server.gateway.text.forms.lark import MAX_REFERENCE_DEPTH
from quartet_server.gateway.text.schema_depth import reference_depth
from quartet_server.runtime.sandbox import Sandbox
from quartet_server.wire.messages import Card
from tests.support import schemas
from tests.support.schemas import response_format
from tests.support.tools import TEMPLATES
from tests.unit.gateway.client_calls import ask, said, text_of
from tests.unit.gateway.scripted import ANSWER, TOKENIZER, until

pytestmark = pytest.mark.timeout(60)


@given(st.lists(st.sets(st.integers(1, 4)), min_size=1, max_size=12))
def test_the_depth_is_that_of_the_longest_chain(jumps):
    targets = [[number + jump for jump in own if number + jump < len(jumps)] for number, own in enumerate(jumps)]
    definitions = {
        f"a/{number}": {"anyOf": [{"$ref": f"#/$defs/a~1{target}"} for target in own]}
        for number, own in enumerate(targets)
    }

    def longest(number):
        return 1 + max(map(longest, targets[number]), default=0)

    assert reference_depth({"$ref": "#/$defs/a~10", "$defs": definitions}) == longest(0)


async def test_a_recursive_schema_and_a_chain_at_the_limit_are_taken(gateway):
    tree = {"type": "array", "items": {"$ref": "#"}}
    for schema in (tree, schemas.chain(MAX_REFERENCE_DEPTH)):
        assert await said(ask(gateway, response_format=response_format(schema))) == ANSWER


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (schemas.chain(1000), "1000 `$ref`s deep, and the limit is 256"),
        (schemas.chain(257, lambda reference: {"allOf": [reference]}), "257 `$ref`s deep"),
        (schemas.anchor_chain(2000), "recurses too deeply"),
    ],
)
async def test_a_schema_that_is_too_deep_is_a_400_and_other_streams_go_on(gateway, worker, schema, cause):
    worker.cards["org/chat"] = Card("f", "chat", 2000, TOKENIZER.to_str(), TEMPLATES["hermes"])
    worker.cues["token 3"] = asyncio.Event()
    stream = ask(gateway, stream=True)
    await until(lambda: worker.reached["token 3"])
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    for field, value in (("response_format", response_format(schema)), ("tools", [tool])):
        with pytest.raises(openai.BadRequestError) as caught:
            await ask(gateway, **{field: value})
        assert cause in caught.value.message
        assert caught.value.param == field
        assert caught.value.code == "invalid_schema"
    worker.cues["token 3"].set()
    assert await text_of(stream) == ANSWER


async def test_a_schema_is_tried_once_for_all_choices_and_later_requests(gateway, monkeypatch):
    tried = []
    call = Sandbox.call
    monkeypatch.setattr(Sandbox, "call", lambda *arguments: tried.append(arguments[1]) or call(*arguments))
    for _ in range(2):
        await ask(gateway, n=3, response_format=response_format({"const": "tried once"}))
    assert len(tried) == 1


async def test_a_costly_schema_holds_up_no_small_one_and_its_trial_ends_with_its_client(gateway, monkeypatch):
    heavy_sandboxes = []
    call = Sandbox.call

    def never_finish_heavy_trials(sandbox, rules, allowance):
        if allowance is not schema_check.LIGHT_TRIAL:
            heavy_sandboxes.append(sandbox)
            sandbox.start().recv(1)  # nothing was asked, so this returns only when the process ends
            heavy_sandboxes.remove(sandbox)
        return call(sandbox, rules, allowance)

    monkeypatch.setattr(Sandbox, "call", never_finish_heavy_trials)
    heavy = ask(gateway, n=16, response_format=response_format(schemas.anchor_chain(2001)))
    await until(lambda: heavy_sandboxes)
    assert await said(ask(gateway, response_format=response_format({"const": "small"}))) == ANSWER
    heavy.cancel()
    await until(lambda: not heavy_sandboxes)
