import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.engine.generation import sampling
from quartet_server.engine.generation.sampling import SamplingRow, sampling_params
from quartet_server.kernels import sampling as sampling_kernels
from quartet_server.kernels.cpu import library
from quartet_server.wire.messages import Sampling

options = st.builds(
    Sampling,
    seed=st.integers(-(2**63), 2**64 - 1),
    temperature=st.sampled_from([0.3, 1.0, 2.0]),
    top_k=st.sampled_from([0, 1, 5, 300, 10**6]),
    top_p=st.sampled_from([1.0, 0.0, 0.3, 0.9]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)


def sample(logits, draws):
    return sampling.sample(logits, draws).tolist()


def random_logits(rows, seed, width=1000):
    return 2 * torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


def transformers_chances(logits, o):
    warpers = [transformers.TemperatureLogitsWarper(o.temperature)]
    warpers += [transformers.TopKLogitsWarper(o.top_k)] if o.top_k else []
    warpers += [transformers.TopPLogitsWarper(o.top_p), transformers.MinPLogitsWarper(o.min_p)]
    return transformers.LogitsProcessorList(warpers)(None, logits[None].double())[0].softmax(-1).float()


@given(st.lists(options, min_size=1, max_size=4), st.integers(0, 1000))
def test_the_filters_leave_what_transformers_leave(batch, seed):
    logits = random_logits(len(batch), seed)
    for ours, row, o in zip(
        sampling_kernels.weights(logits, [sampling_params(o, 0) for o in batch]), logits, batch, strict=True
    ):
        torch.testing.assert_close(ours / ours.sum(), transformers_chances(row, o), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("build", library.available())
@given(
    st.lists(options, min_size=1, max_size=4), st.integers(0, 1000), st.sampled_from([1, 37, 1000, 5003]), st.booleans()
)
def test_the_native_kernel_draws_what_torch_draws(build, batch, seed, width, tied):
    logits = random_logits(len(batch) + 1, seed, width)
    logits = (4 * logits).round() / 4 if tied else logits
    logits[:, 1::7] = -torch.inf
    table = [sampling_kernels.SamplingParams(0), *(sampling_params(o, seed) for o in batch)]
    assert torch.equal(
        sampling_kernels.sample_natively(library.load(build), logits, table),
        sampling_kernels.sample_in_torch(logits, table),
    )


@given(st.lists(options, min_size=2, max_size=4), st.integers(0, 1000))
def test_a_draw_does_not_depend_on_its_batch(batch, seed):
    logits, draws = random_logits(len(batch), seed), [SamplingRow(o, [1] * (3 + i), 1) for i, o in enumerate(batch)]
    alone = [sample(row[None].clone(), [draw])[0] for row, draw in zip(logits, draws, strict=True)]
    assert sample(logits, draws) == alone


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(varied):
    logits, count = torch.tensor([1.0, 0.0, -torch.inf, 2.0, -1.0]), 4000
    draws = [
        SamplingRow(Sampling(seed=i), [0], 1) if varied == "seed" else SamplingRow(Sampling(seed=7), [0] * (i + 1), 1)
        for i in range(count)
    ]
    shares = torch.tensor(sample(logits.repeat(count, 1), draws)).bincount(minlength=5) / count
    torch.testing.assert_close(shares, logits.softmax(0), atol=0.025, rtol=0)
    assert shares[2] == 0


def test_the_repetition_penalty_is_transformers():
    logits, tokens = random_logits(1, 0, width=20), [3, 4, 4, 9, 11, 12]
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([tokens]), logits.clone())
    assert sample(logits, [SamplingRow(Sampling(temperature=0, repetition_penalty=1.7), tokens, 3)]) == [
        expected.argmax()
    ]
    torch.testing.assert_close(logits, expected)


def test_presence_and_frequency_count_the_answer_alone():
    logits, o = torch.zeros(1, 4), Sampling(temperature=0, presence_penalty=0.5, frequency_penalty=0.25)
    sample(logits, [SamplingRow(o, [0, 0, 1, 2, 2, 2], prompt_length=2)])
    assert logits.tolist() == [[0, -0.75, -1.25, 0]]


@pytest.mark.parametrize("penalty", [1e-300, 1e-30, 1e30, 1e300])
@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-5, 2])
def test_extreme_options_give_a_token_and_spare_the_next_row(penalty, temperature):
    logits = torch.tensor([[5.0, 0.0, -3.0, 1.0], [0.0, 0.0, 90.0, 0.0]])
    extreme = Sampling(temperature=temperature, repetition_penalty=penalty, top_p=0.5)
    first, second = sample(logits, [SamplingRow(extreme, [0, 1, 2], 1), SamplingRow(Sampling(top_p=0.5), [0], 1)])
    assert first in ({0} if penalty < 1 else {0, 1, 3})
    assert second == 2


def test_logits_that_are_not_numbers_spare_the_next_row():
    logits = torch.tensor([[torch.nan] * 4, [0.0, 0.0, 90.0, 0.0]])
    assert sample(logits, [SamplingRow(Sampling(top_p=0.5), [0], 1)] * 2)[1] == 2
