"""A scripted model that thinks and calls tools in Qwen's way, for the real gateway to stand before."""

import json
from contextlib import asynccontextmanager
from itertools import takewhile

from msgspec.structs import replace

from quartet_server.wire import messages as wire
from tests.unit.gateway.scripted import TOKENIZER, Worker, gateway_before

MODEL = "org/chat"
TEMPLATE = r"""
{%- if tools %}{{ '<|start|>tools\n' }}{{ tools | tojson }}{{ '<|end|>\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {%- if message.content is string %}{{ message.content }}{% else %}
        {%- for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n' }}{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
        {{- '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start|>assistant\n' }}
    {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


class Agent(Worker):
    """Gives the answer whose number is that of the assistant's turns in the prompt, or else the last.

    It reports as cached what the prompt has in common with the one before.
    """

    def __init__(self, *answers, context=200_000, model=MODEL, template=TEMPLATE):
        super().__init__()
        self.answers = answers
        self.models[model] = self.models[MODEL]
        self.cards[model] = wire.Card("f", "chat", context, TOKENIZER.to_str(), template, image_token="<image>")

    @property
    def generations(self):
        return [request.generation for request in self.seen["generate"]]

    @property
    def prompts(self):
        return [TOKENIZER.decode(generation.prompt, skip_special_tokens=False) for generation in self.generations]

    def moment_after(self, text):
        """Returns the cue for the first token of the first answer that comes after this text."""
        answer = self.answers[0]
        return f"token {len(TOKENIZER.encode(answer[: answer.index(text) + len(text)]).ids) + 1}"

    def _generate(self, request):
        turn = self.prompts[-1].count("<|start|>assistant") - 1
        self.answer = TOKENIZER.encode(self.answers[min(turn, len(self.answers) - 1)]).ids
        earlier = self.generations[-2].prompt if len(self.generations) > 1 else []
        cached = sum(takewhile(bool, map(int.__eq__, earlier, request.generation.prompt[:-1])))
        for moment, tokens in super()._generate(request):
            yield moment, replace(tokens, cached=cached)


@asynccontextmanager
async def failing_over(answer, after):
    """Yields a gateway whose first worker dies after writing the text `after`, and checks that another went on."""
    first = Agent(answer)
    second = Agent(answer)
    second.models["speech"].running = 50
    first.cues[first.moment_after(after)] = "die"
    async with gateway_before(first, second) as gateway:
        await gateway.sees(first, second)
        yield gateway
    assert not first.alive
    assert second.generations[-1].generated


async def named_events(gateway, path, body):
    """Returns a stream's events as plain values, having checked that each is named for its type."""
    async with gateway.http.post(path, json={"model": MODEL, **body, "stream": True}) as response:
        text = await response.text()
        assert response.status == 200, text
    events = []
    for lines in text.removesuffix("\n\n").split("\n\n"):
        name, data = lines.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
