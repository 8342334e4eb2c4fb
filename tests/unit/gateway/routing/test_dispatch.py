"""Which pods the gateway sends work to."""

import asyncio

import pytest

from quartet_server.contract.roles import Role
from quartet_server.wire.affinity import AffinityIndex, PrefixHashes
from quartet_server.wire.messages import Generation, MediaRef
from tests.unit.gateway.client_calls import ask, image, said
from tests.unit.gateway.scripted import ANSWER, Worker, gateway_before, until

pytestmark = pytest.mark.timeout(60)


async def test_a_burst_is_spread_over_the_pods():
    workers = [Worker(), Worker()]
    async with gateway_before(*workers) as gateway:
        await gateway.sees(*workers)
        go = asyncio.Event()
        for worker in workers:
            worker.cues["token 2"] = go
        burst = [ask(gateway) for _ in range(8)]
        await until(lambda: sum(worker.open["generate"] for worker in workers) == 8)
        go.set()
        assert {await said(asking) for asking in burst} == {ANSWER}
    assert [len(worker.seen["generate"]) for worker in workers] == [4, 4]


async def test_decode_computes_prompts_only_while_no_prefill_pod_is_up():
    prefill = Worker(Role.PREFILL)
    decode = Worker(Role.DECODE)
    async with gateway_before(prefill, decode) as gateway:
        for alive in (True, False, True):
            prefill.alive = alive
            if alive:
                await gateway.sees(prefill, decode)
            else:
                await gateway.shows("/status", '"report":null')
            assert await said(ask(gateway)) == ANSWER
    calls = [(call.prefill_pod, call.fallback) for call in decode.seen["generate"]]
    assert calls == [(prefill.address, False), (None, True), (prefill.address, False)]


@pytest.mark.parametrize(("bypass", "expected"), [(False, [0, 4]), (True, [2, 2])])
async def test_repeats_go_to_the_pods_that_have_them(bypass, expected):
    encoders = [Worker(Role.VISUAL) for _ in range(2)]
    decoders = [Worker(Role.PREFILL, Role.DECODE) for _ in range(2)]
    async with gateway_before(*encoders, *decoders) as gateway:
        await gateway.sees(*encoders, *decoders)
        for _ in range(4):
            await ask(gateway, image(b"x" * 70), extra_body={"disable_prompt_cache": bypass})
    assert sorted(len(worker.seen["encode"]) for worker in encoders) == expected
    assert sorted(len(worker.seen["generate"]) for worker in decoders) == expected


@pytest.mark.parametrize(
    ("prompt", "key", "cost"),
    [([1] * 512, "a", 8), ([1] * 256 + [2] * 999, "a", 9), ([1] * 4096, "a", 6), ([1] * 512, "b", 10)],
    ids=["512 tokens", "the shared start", "at most four", "another image"],
)
def test_a_prefix_outweighs_some_load(prompt, key, cost):
    def hashes(prompt, key):
        return PrefixHashes.of_prompt(Generation("m", "f", [9, *prompt], 1, media=[MediaRef(key, 1, token=9)]))

    affinity = AffinityIndex()
    affinity.note(hashes([1] * 4096, "a"))
    assert affinity.cost(10, hashes(prompt, key))[0] == cost


async def test_decode_is_told_of_the_answers_that_a_stop_string_ended(pair):
    gateway, first, _ = pair
    stopped = await ask(gateway, stop="sat")
    for _ in range(2):
        await ask(gateway)
    assert [call.stopped for call in first.seen["generate"]] == [[], [stopped.usage.completion_tokens], []]


async def test_a_pod_of_another_wire_version_is_sent_nothing():
    old = Worker()
    new = Worker()
    new.wire += 1
    old.models["speech"].running = 50
    async with gateway_before(new, old) as gateway:
        await gateway.sees(new)
        assert await said(ask(gateway)) == ANSWER
    assert not new.seen
