"""Measures one stream's rate with prompt lookup and without, on answers that do and do not repeat their prompt."""

import statistics
import time
from typing import NamedTuple

import openai
from servers import TEXT_MODEL, quartet

ROUNDS = 5
CODE = """def merge(left, right):
    result = []
    while left and right:
        if left[0] <= right[0]:
            result.append(left.pop(0))
        else:
            result.append(right.pop(0))
    return result + left + right
"""
NOTE = """The library opens at nine on weekdays and at ten on Saturdays. Members may borrow twelve books for three \
weeks. Books that come back late cost twenty cents a day. The reading room on the second floor is closed for repairs."""
PROMPTS = {
    "Editing code": f"Add a docstring to this function:\n\n{CODE}",
    "Correcting a text": f"Correct the spelling of this text:\n\n{NOTE}",
    "Open question": "Explain why the sky is blue.",
}


class Answer(NamedTuple):
    text: str
    tokens_a_second: float
    """The rate from the first token on."""


def ask(client: openai.OpenAI, model: str, prompt: str) -> Answer:
    stream = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": prompt}],
        temperature=0,
        max_tokens=128,
        stream=True,
        stream_options={"include_usage": True},
    )
    start = time.perf_counter()  # the header has come, and the first token with it
    *chunks, last = stream
    assert last.usage is not None
    rate = (last.usage.completion_tokens - 1) / (time.perf_counter() - start)
    return Answer("".join(chunk.choices[0].delta.content or "" for chunk in chunks), rate)


def row(client: openai.OpenAI, name: str, prompt: str) -> str:
    rounds = [(ask(client, "none", prompt), ask(client, "promptLookup", prompt)) for _ in range(ROUNDS + 1)]
    del rounds[0]  # it only warms up
    if len({answer.text for pair in rounds for answer in pair}) > 1:
        raise RuntimeError(f"The answers to {name} differ.")
    plain_rate = statistics.median(plain.tokens_a_second for plain, _ in rounds)
    lookup_rate = statistics.median(lookup.tokens_a_second for _, lookup in rounds)
    ratios = [lookup.tokens_a_second / plain.tokens_a_second for plain, lookup in rounds]
    spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"| {name} | {plain_rate:.0f} tok/s | {lookup_rate:.0f} tok/s | {spread} |"


def main() -> None:
    models = [{"name": mode, "uri": f"hf://{TEXT_MODEL}", "speculation": mode} for mode in ("none", "promptLookup")]
    print("| Prompt | Plain | With lookup | Ratio |\n|---|---|---|---|")
    with quartet(["decode"], *models) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        for name, prompt in PROMPTS.items():
            print(row(client, name, prompt))


if __name__ == "__main__":
    main()
