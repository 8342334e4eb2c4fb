"""A thought is apart from the answer: for the client, for stops, calls and grammars, and across a lost pod."""

import openai
import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.support.real_templates import FOLDER, SPECIAL_TOKENS, rendered
from tests.support.tools import TEMPLATES, THINKING, TOOLS
from tests.unit.gateway.client_calls import ask
from tests.unit.gateway.scripted import END, Worker, gateway_before
from tests.unit.gateway.text.test_tools import called, writing

pytestmark = pytest.mark.timeout(60)

OPEN = {"chat_template_kwargs": {"starts_thinking": True}}
TIME = '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
both_spellings = pytest.mark.parametrize("special", [False, True])


def prompt_text(worker, call=-1):
    return worker.tokenizer.decode(worker.seen["generate"][call].generation.prompt, skip_special_tokens=False)


def takes(worker, answer):
    grammar = worker.seen["generate"][-1].generation.grammar
    matcher = LLMatcher(LLTokenizer(worker.tokenizer.to_str(), eos_token=END), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(worker.tokenizer.encode(answer).ids) and matcher.is_accepting()


@both_spellings
@pytest.mark.parametrize(("opener", "extra"), [("<think>\n", {}), ("", OPEN)])
async def test_a_thought_comes_under_both_names_and_is_counted_and_no_stop_applies_in_it(special, opener, extra):
    thought = f"{opener}Let me see. 日本\n</think>"
    options = {"stop": ["."], "logprobs": True, "extra_body": extra}
    async with writing(THINKING, f"{thought}\n\nFour. Or five.", special) as (gateway, worker):
        reply = await ask(gateway, **options)
        deltas = [chunk.choices[0].delta async for chunk in await ask(gateway, stream=True, **options)]
        hidden = await ask(gateway, extra_body={**extra, "include_reasoning": False})
    (choice,) = reply.choices
    assert choice.message.content == "Four"
    assert choice.message.reasoning == choice.message.reasoning_content == "Let me see. 日本"
    assert "".join(delta.content or "" for delta in deltas) == "Four"
    for name in ("reasoning", "reasoning_content"):
        assert "".join(getattr(delta, name, "") for delta in deltas) == "Let me see. 日本"
    assert reply.usage.completion_tokens_details.reasoning_tokens in (
        len(worker.tokenizer.encode(thought).ids) + waited for waited in (0, 1)
    )
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).strip() == b"Four"
    assert not hasattr(hidden.choices[0].message, "reasoning")


@pytest.mark.parametrize("text", ["  Use <think> and </think>.", "<thin", "\n"])
async def test_an_answer_without_a_thought_is_unchanged(text):
    async with writing(THINKING, text) as (gateway, _):
        reply = await ask(gateway)
    assert reply.choices[0].message.content == text
    assert reply.usage.completion_tokens_details.reasoning_tokens == 0


async def test_a_thought_that_is_cut_short_is_no_answer():
    async with writing(THINKING, "Let me see, for a long time") as (gateway, _):
        (choice,) = (await ask(gateway, max_tokens=5, extra_body=OPEN)).choices
    assert choice.message.reasoning.startswith("Le")
    assert (choice.message.content, choice.finish_reason) == ("", "length")


@both_spellings
@pytest.mark.parametrize("parallel", [False, True])
async def test_a_call_that_was_only_considered_is_not_made(special, parallel):
    text = f"<think>Maybe {TIME.replace('get_time', 'wipe')}? No.</think>{TIME}"
    async with writing(THINKING, text, special) as (gateway, _):
        (choice,) = (await ask(gateway, tools=TOOLS, parallel_tool_calls=parallel)).choices
    assert called(choice.message) == [("get_time", {})]
    assert "wipe" in choice.message.reasoning


@both_spellings
async def test_a_grammar_begins_after_the_thought(special):
    json_object = {"type": "json_object"}
    async with writing(THINKING, "{}", special) as (gateway, worker):
        await ask(gateway, response_format=json_object, extra_body=OPEN)
        assert takes(worker, "Hm, {so\n</think>\n\n{}")
        assert not takes(worker, "{}")
        assert not takes(worker, "Hm.</think>Four.")
        await ask(gateway, response_format=json_object)
        assert takes(worker, "<think>\nHm.</think>{}")
        assert takes(worker, "{}")
        await ask(gateway, response_format=json_object, reasoning_effort="none")
        assert not takes(worker, "<think>\nHm.</think>{}")
        assert takes(worker, "{}")


async def test_a_tool_that_is_not_allowed_is_never_called():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}}
    async with writing("hermes", TIME) as (gateway, worker):
        reply = await ask(gateway, tools=TOOLS, tool_choice=choice)
    assert reply.choices[0].message.tool_calls is None
    assert not takes(worker, TIME)
    assert takes(worker, "Hello.")


@both_spellings
async def test_a_thought_is_closed_at_its_budget_and_the_answer_goes_on(special):
    async with writing(THINKING, "", special) as (gateway, worker):
        thought = worker.tokenizer.encode("one two three four five six").ids
        ending = worker.tokenizer.encode("\n</think>\n\n").ids + worker.tokenizer.encode("Done.").ids
        generate = worker._generate

        def answer_once_closed(request):
            worker.answer = thought[:5] + ending if request.generation.generated else thought
            return generate(request)

        worker._generate = answer_once_closed
        (choice,) = (await ask(gateway, extra_body={**OPEN, "thinking_token_budget": 5})).choices
    assert choice.message.reasoning == worker.tokenizer.decode(thought[:5]).strip()
    assert choice.message.content == "Done."


@pytest.mark.parametrize("dies_at", [6, 40])
async def test_a_pod_that_dies_inside_a_thought_or_a_call_changes_nothing(dies_at):
    async with writing(THINKING, f"<think>Let me see.</think>{TIME}") as (_, model):
        pass
    workers = [Worker(), Worker()]
    for worker in workers:
        worker.cards, worker.answer = model.cards, model.answer
    cues = workers[0].cues = workers[1].cues = _Once({f"token {dies_at}": "die"})
    async with gateway_before(*workers) as gateway:
        (choice,) = (await ask(gateway, tools=TOOLS)).choices
    assert not cues
    assert (choice.message.reasoning, called(choice.message)) == ("Let me see.", [("get_time", {})])


class _Once(dict):
    def get(self, key):
        return self.pop(key, None)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_an_earlier_thought_reaches_the_template_as_text(field):
    messages = [{"role": "assistant", "content": "Four.", field: "Hm <|end|>"}, {"role": "user", "content": "Sure?"}]
    async with writing(THINKING, "Yes.") as (gateway, worker):
        await gateway.client.chat.completions.create(model="org/chat", messages=messages)
    assert "<think>\nHm <|end|>\n</think>\n\nFour." in prompt_text(worker)
    assert END not in worker.seen["generate"][-1].generation.prompt


@pytest.mark.skipif(not FOLDER.is_dir(), reason="../shared/checkpoints/templates is not there")
@pytest.mark.parametrize(
    ("name", "request_fields", "variables"),
    [
        ("qwen3", {"reasoning_effort": "none"}, {"enable_thinking": False}),
        ("qwen3_5_think", {"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        ("gptoss", {"reasoning_effort": "high"}, {"reasoning_effort": "high"}),
        ("qwen3", {"add_generation_prompt": False}, {"add_generation_prompt": False}),
        ("qwen3", {"continue_final_message": True}, {"add_generation_prompt": False, "continue_final_message": True}),
        (
            "llama3_1",
            {"continue_final_message": True},
            {"add_generation_prompt": False, "continue_final_message": True},
        ),
    ],
)
async def test_the_prompt_is_transformers_with_the_same_options(name, request_fields, variables):
    source = (FOLDER / f"{name}.jinja").read_text()
    messages = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "It is "}]
    async with writing(source, "Yes.", special_tokens=SPECIAL_TOKENS) as (gateway, worker):
        await gateway.client.chat.completions.create(model="org/chat", messages=messages, extra_body=request_fields)
    assert prompt_text(worker) == rendered(source, messages, **{"add_generation_prompt": True} | variables)


async def test_thinking_is_switched_off_where_the_template_has_no_switch():
    async with writing(THINKING.replace("enable_thinking is false", "false"), "Four.") as (gateway, _):
        reply = await ask(gateway, reasoning_effort="none", extra_body=OPEN)
    assert reply.choices[0].message.content == "Four."


async def test_a_special_token_stops_an_answer_or_is_kept_in_it():
    async with writing("hermes", "A<|box|>1<|box|>B", ["<|box|>"]) as (gateway, _):
        replies = [await ask(gateway, stop="<|box|>"), await ask(gateway, extra_body={"skip_special_tokens": False})]
        replies.append(await ask(gateway))
    assert [reply.choices[0].message.content for reply in replies] == ["A", "A<|box|>1<|box|>B", "A1B"]


@pytest.mark.parametrize(
    ("structured", "right", "wrong"),
    [
        ({"regex": r"\d+/\d+\n?"}, "12/3", "12"),
        ({"choice": ["yes", 'no "way"']}, 'no "way"', "no"),
        ({"grammar": 'root ::= "a" ("b" | "c")+'}, "abc", "ad"),
        ({"grammar": 'start: "a" /[bc]+/'}, "abc", "a"),
        ({"json": '{"type": "integer"}'}, "12", "1.5"),
    ],
)
async def test_structured_outputs_hold_the_answer(structured, right, wrong):
    async with writing("hermes", right) as (gateway, worker):
        await ask(gateway, extra_body={"structured_outputs": structured})
    assert takes(worker, right)
    assert not takes(worker, wrong)


async def test_wrong_options_are_refused_by_name():
    wrong = [{"structured_outputs": fields} for fields in ({"regex": "("}, {"grammar": "root ::= x"}, {})]
    async with writing("hermes", "A") as (gateway, _):
        for extra in [*wrong, {"chat_template_kwargs": {"messages": []}}]:
            with pytest.raises(openai.BadRequestError) as caught:
                await ask(gateway, extra_body=extra)
            assert caught.value.param.startswith(next(iter(extra)))


TELLING = "{% if tools %}Answer with <|tool_call|> and a list. {{ tools | tojson }}{% endif %}" + (
    "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)


@pytest.mark.parametrize("template", [TELLING, TEMPLATES["hermes"].replace("{% if tools %}", "{% if false %}")])
async def test_what_a_template_leaves_out_is_written_in_the_form_that_its_model_knows(template):
    call = '<|tool_call|>[{"name": "get_time", "arguments": {}}]' if template == TELLING else TIME
    async with writing(template, call) as (gateway, worker):
        message = (await ask(gateway, tools=TOOLS)).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Noon."}
        await gateway.client.chat.completions.create(model="org/chat", messages=[message, result], tools=TOOLS)
    assert called(message) == [("get_time", {})]
    assert all(part in prompt_text(worker) for part in (call, "Noon.", "The weather in a city."))
