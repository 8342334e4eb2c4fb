"""An agent's turns over each of the three APIs, on real pods: the prefix cache stays warm, and decode may die."""

import itertools
import json
import urllib.request
from typing import NamedTuple

import pytest

from tests.support.deployment import eventually, serve
from tests.support.tools import THINKING

MODEL = "ending"
TEMPLATE = THINKING.replace("starts_thinking", "true")  # a random model would never open a thought by itself
MOST_TOKENS = 3000
VARYING = {"id", "item_id", "call_id", "created", "created_at", "completed_at", "sequence_number"}
VARYING |= {"input_tokens", "cached_tokens", "cache_read_input_tokens"}  # a repeated prompt is cached


def parameters(length):
    city = {"type": "string", "pattern": f"^[a-z]{{{length}}}$"}
    return {"type": "object", "properties": {"city": city}, "required": ["city"], "additionalProperties": False}


class Turn(NamedTuple):
    """One answer, and what the client makes of it."""

    prompt_tokens: int
    cached_tokens: int
    sent_back: list


class Chat:
    path = "/v1/chat/completions"

    def body(self, history, thinks, length):
        function = {"name": "weather", "parameters": parameters(length), "strict": True}
        return {
            "messages": history,
            "tools": [{"type": "function", "function": function}],
            "tool_choice": {"type": "function", "function": {"name": "weather"}},
            "reasoning_effort": "high" if thinks else "none",
            "max_tokens": MOST_TOKENS,
        }

    def turn(self, reply, result):
        message = reply["choices"][0]["message"]
        answer = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result}
        usage = reply["usage"]
        return Turn(usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], [message, answer])

    def delta(self, event):
        return event["choices"][0]["delta"].get("reasoning")


class Responses:
    path = "/v1/responses"

    def body(self, history, thinks, length):
        return {
            "input": history,
            "tools": [{"type": "function", "name": "weather", "parameters": parameters(length), "strict": True}],
            "tool_choice": {"type": "function", "name": "weather"},
            "reasoning": {"effort": "high" if thinks else "none"},
            "max_output_tokens": MOST_TOKENS,
        }

    def turn(self, reply, result):
        answer = {"type": "function_call_output", "call_id": reply["output"][-1]["call_id"], "output": result}
        usage = reply["usage"]
        return Turn(usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], [*reply["output"], answer])

    def delta(self, event):
        return event.get("delta")


class Messages:
    path = "/v1/messages"

    def body(self, history, thinks, length):
        return {
            "system": f"x-anthropic-billing-header: cch={len(history)};\nYou are an agent.",
            "messages": history,
            "tools": [{"name": "weather", "input_schema": parameters(length), "strict": True}],
            "tool_choice": {"type": "tool", "name": "weather"},
            "thinking": {"type": "adaptive" if thinks else "disabled"},
            "max_tokens": MOST_TOKENS,
        }

    def turn(self, reply, result):
        answer = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": result}
        sent_back = [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [answer]}]
        cached = reply["usage"]["cache_read_input_tokens"]
        return Turn(reply["usage"]["input_tokens"] + cached, cached, sent_back)

    def delta(self, event):
        delta = event.get("delta", {})
        return delta.get("thinking", delta.get("partial_json"))


APIS = pytest.mark.parametrize("api", [Chat(), Responses(), Messages()], ids=lambda api: type(api).__name__)


@pytest.fixture(scope="module")
def pods(zoo, tmp_path_factory):
    spec = {"models": [zoo.model(MODEL, chatTemplate=TEMPLATE)], "decode": {"replicas": 2}}
    with serve(tmp_path_factory.mktemp("agents"), spec) as pods:
        eventually(pods.healthy, seconds=240)
        yield pods


def post(pods, api, body):
    data = json.dumps({"model": MODEL, "seed": 1, **body}).encode()
    request = urllib.request.Request(pods.url + api.path, data, {"Content-Type": "application/json"})
    return urllib.request.urlopen(request, timeout=300)


@APIS
def test_each_later_turn_of_five_finds_nine_tenths_of_the_earlier_prompt_cached(pods, api):
    history = [{"role": "user", "content": f"{api.path} is asked for the weather in five cities. " * 4}]
    turns = []
    for number in range(5):
        with post(pods, api, api.body(history, thinks=False, length=8)) as response:
            turns.append(api.turn(json.load(response), f"It is {number} degrees."))
        history += turns[-1].sent_back
    shares = [later.cached_tokens / earlier.prompt_tokens for earlier, later in itertools.pairwise(turns)]
    print(api.path, shares)
    assert min(shares) >= 0.9
    assert turns[0].cached_tokens < 0.9 * turns[0].prompt_tokens


def events(response):
    """Yields a stream's events, without what differs between any two answers."""

    def lasting(fields):
        return {key: value for key, value in fields.items() if key not in VARYING}

    return (json.loads(line[6:], object_hook=lasting) for line in response if line.startswith(b"data: {"))


def joined(api, stream):
    """Joins neighbouring deltas, since the number of tokens in one depends on timing."""
    groups = itertools.groupby(stream, key=lambda event: api.delta(event) is None)
    return [list(group) if is_other else "".join(map(api.delta, group)) for is_other, group in groups]


@pytest.mark.long
@APIS
@pytest.mark.parametrize("inside", ["thought", "call"])
def test_killing_decode_changes_nothing_that_the_client_sees(pods, api, inside):
    """The answer is one long thought, or one long call. A chat shows none of a call until it is whole."""
    body = api.body([{"role": "user", "content": "Well?"}], thinks=inside == "thought", length=MOST_TOKENS - 200)
    body["stream"] = True
    moves = pods.gateway_metric("moves_total", reason="lost")
    with post(pods, api, body) as response:
        stream = events(response)
        disturbed = list(itertools.islice(stream, 1 if isinstance(api, Chat) and inside == "call" else 12))
        with pods.suspended("decode"):
            (address,) = (pod for pod in pods.pods("decode") if pods.pod_metric(pod, "quartet_requests_running"))
            pods.listener(address).kill()
        disturbed += stream
    assert pods.gateway_metric("moves_total", reason="lost") == moves + 1
    with post(pods, api, body) as response:
        assert joined(api, disturbed) == joined(api, events(response))
    assert len(json.dumps(disturbed)) > MOST_TOKENS
    eventually(pods.healthy, seconds=240)
