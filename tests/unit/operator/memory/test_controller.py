"""The memory controller with simulated pods, on a virtual clock."""

import asyncio
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_operator.memory.controller import MemoryController
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import MemoryPolicy
from tests.support.simulated import LOAD_SECONDS, entry, now, on_a_virtual_clock, simulated

POLICY = MemoryPolicy()


@pytest.mark.parametrize(
    ("leaky", "silent", "reasons"),
    [(False, False, ["Released"]), (True, False, ["Released", "Evicted"]), (True, True, ["Released"])],
    ids=["releasing is enough", "it frees nothing", "a report is missing"],
)
def test_the_controller_evicts_only_on_fresh_and_complete_reports(leaky, silent, reasons):
    async def run():
        async with simulated(entry("kv", 300)) as decode:
            await decode.use("kv")
            await asyncio.sleep(30)
            decode.ranks.extra = 470
            decode.ranks.leaky = leaky
            readings = {"d": decode.report()} | ({"p": None} if silent else {})
            return await MemoryController(lambda _, order: decode.obey(order)).run_round(readings, POLICY)

    notices = on_a_virtual_clock(run())
    assert [notice.reason for notice in notices] == reasons
    assert (
        notices[0].message
        == 'Released 40 B that model "kv" could spare on decode, since decode was using 91% of 1000 B.'
    )


@settings(max_examples=60)
@given(
    sizes=st.lists(st.tuples(st.integers(50, 780), st.integers(50, 780), st.integers(0, 2)), min_size=2, max_size=5),
    requests=st.lists(
        st.tuples(st.integers(0, 4), st.sampled_from([0, 0, 0.5, 8]), st.sampled_from([0.1, 5])), max_size=40
    ),
    operator=st.booleans(),
)
def test_no_starvation_no_deadlock_and_no_thrash(sizes, requests, operator):
    """A model's size differs by role, so each pod begins with other models.

    A request holds decode while it waits for prefill.
    """
    policy = {"min_residency": 10, "high_watermark": 0.8, "low_watermark": 0.6}

    decode_models = []
    prefill_models = []
    for number, (decode_bytes, prefill_bytes, priority) in enumerate(sizes):
        decode_models.append(entry(f"kv{number}", decode_bytes, priority=priority))
        prefill_models.append(entry(f"kv{number}", prefill_bytes, priority=priority))

    async def run():
        async with (
            simulated(*decode_models, **policy) as decode,
            simulated(*prefill_models, role=Role.PREFILL, **policy) as prefill,
        ):
            pods = {"d": decode, "p": prefill}

            async def control_memory():
                controller = MemoryController(lambda name, order: pods[name].obey(order))
                while operator:
                    reports = {name: pod.report() for name, pod in pods.items()}
                    await controller.run_round(reports, MemoryPolicy(**policy))
                    await asyncio.sleep(3)

            async def request(name, seconds):
                start = now()
                async with decode.hold(name):
                    async with prefill.hold(name, admitted_elsewhere=True):
                        await asyncio.sleep(0.1)
                    await asyncio.sleep(seconds)
                assert now() - start < (len(sizes) + 1) * (10 + 5 + 3 * LOAD_SECONDS) * 2

            controlling = asyncio.ensure_future(control_memory())
            answers = []
            for number, pause, seconds in requests:
                answers.append(asyncio.ensure_future(request(f"kv{number % len(sizes)}", seconds)))
                await asyncio.sleep(pause)
            await asyncio.gather(*answers)
            await asyncio.sleep(150)
            settled = now()
            await asyncio.sleep(150)
            controlling.cancel()
            for pod in pods.values():
                assert pod.ranks.peak <= 950
                assert not [call for call in pod.ranks.calls if call[2] > settled]
                assert not any(model.holds or model.waiters for model in pod.models.values())
                assert not operator or pod.report().device.share <= 0.8
                turns = len(list(itertools.groupby(number % len(sizes) for number, _, _ in requests)))
                assert len(pod.did("load")) <= 2 * turns + 2 * len(sizes)

    on_a_virtual_clock(run())
