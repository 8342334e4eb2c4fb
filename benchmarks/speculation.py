"""One stream's rate with prompt lookup and without, on answers that repeat their prompt and on one that does not."""

import statistics
import time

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


def answer(client: openai.OpenAI, model: str, prompt: str) -> tuple[str, float]:
    stream = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": prompt}],
        temperature=0,
        max_tokens=128,
        stream=True,
        stream_options={"include_usage": True},
    )
    start, chunks = time.perf_counter(), list(stream)  # the header comes with the first token
    assert chunks[-1].usage is not None
    rate = (chunks[-1].usage.completion_tokens - 1) / (time.perf_counter() - start)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]), rate


def main() -> None:
    models = [{"name": it, "uri": f"hf://{TEXT_MODEL}", "speculation": it} for it in ("none", "promptLookup")]
    print("| Prompt | Plain | With lookup | Ratio |\n|---|---|---|---|")
    with quartet(["decode"], *models) as (url, _), openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        for name, prompt in PROMPTS.items():
            rounds = [[answer(client, model["name"], prompt) for model in models] for _ in range(ROUNDS + 1)][1:]
            if len({text for pair in rounds for text, _ in pair}) > 1:
                raise RuntimeError(f"The answers to {name} differ.")
            plain, guessed = ([pair[side][1] for pair in rounds] for side in (0, 1))
            ratios = [b / a for a, b in zip(plain, guessed, strict=True)]
            rates = f"{statistics.median(plain):.0f} tok/s | {statistics.median(guessed):.0f} tok/s"
            print(f"| {name} | {rates} | {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) |")


if __name__ == "__main__":
    main()
