"""A request that crashes its worker is found out and fails alone. Its neighbours get their answers, unchanged."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.support.chat import ask, check
from tests.support.deployment import eventually, serve
from tests.support.prompts import picture

pytestmark = pytest.mark.long

ENDS_THE_RANK = 290  # no text has these, and no greedy answer of this test
ENDS_THE_POD = 291
HARMLESS = {"logit_bias": {ENDS_THE_RANK: -100, ENDS_THE_POD: -100}, "temperature": 1, "max_tokens": 600}


@pytest.fixture(scope="module")
def deployment(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashes")
    environment = {
        "PYTHONPATH": str(Path(__file__).parents[1] / "support/crashing_rank"),
        "CRASHING_RANK_TOKEN": str(ENDS_THE_RANK),
        "CRASHING_RANK_LOG": str(folder / "crashes"),
    }
    spec = {"models": [zoo.model("llama"), zoo.model("llava")], "prefill": {}, "decode": {"replicas": 2}}
    with serve(folder, spec, environment) as deployment:
        deployment.crashes = folder / "crashes"
        yield deployment


def complete(pods, prompt, **options):
    return pods.client.completions.create(model="llama", prompt=prompt, max_tokens=8, **options)


CRASHES = {
    "in its prompt": (lambda pods: complete(pods, [5, ENDS_THE_RANK, 6]), {2}),
    # The choices may be spread over both decode pods, and each pod may then crash twice.
    "in its answers": (lambda pods: complete(pods, [5, 6], logit_bias={ENDS_THE_RANK: 100}, n=3), {2, 3, 4}),
    "in its picture": (lambda pods: ask(pods, "llava", [picture(1, (77, 50))]), {2}),
    "with its whole pod": (lambda pods: complete(pods, [5, 6], logit_bias={ENDS_THE_POD: 100}), {3}),
}


@pytest.mark.parametrize("where", CRASHES)
def test_a_request_that_crashes_is_tried_once_alone_and_then_fails(deployment, zoo, where):
    send_the_culprit, expected_crashes = CRASHES[where]
    eventually(deployment.healthy, seconds=240)
    deployment.crashes.write_text("")

    def story(seed, **options):
        return ask(deployment, "llama", [f"Story {seed}"], seed=seed, **HARMLESS, **options)

    def rest_of(stream):
        return [token for chunk in stream for token in chunk.choices[0].token_ids]

    with ThreadPoolExecutor(6) as pool:
        streams = list(pool.map(lambda seed: story(seed, stream=True), range(4)))  # each has its first token
        answers = pool.map(rest_of, streams)
        with pytest.raises(openai.UnprocessableEntityError) as refusal:
            send_the_culprit(deployment)
        assert list(answers) == [reply.choices[0].token_ids for reply in pool.map(story, range(4))]
    assert refusal.value.code == "request_crashed_worker"
    assert len(deployment.crashes.read_text().splitlines()) in expected_crashes
    check(deployment, "llava", zoo["llava"], [picture(2), "What is this?"])
    eventually(deployment.healthy, seconds=240)
    eventually(deployment.idle)
