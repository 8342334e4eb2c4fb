"""Penalties, filters and random sampling, against transformers and between the two kernels."""

from functools import partial

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.engine.generation import sampling
from quartet_server.engine.generation.sampling import SamplingRow, sampling_params
from quartet_server.kernels import sampling as sampling_kernels
from quartet_server.kernels.cpu import library
from quartet_server.kernels.sampling import NO_TOKEN, SamplingParams
from quartet_server.wire.messages import Sampling

any_options = st.builds(
    Sampling,
    seed=st.integers(-(2**63), 2**64 - 1),
    temperature=st.sampled_from([0.3, 1.0, 2.0]),
    top_k=st.sampled_from([0, 1, 5, 300, 10**6]),
    top_p=st.sampled_from([1.0, 0.0, 0.3, 0.9]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)


def sample(logits, rows):
    return sampling.sample(logits, rows).tolist()


def random_logits(rows, seed, width=1000):
    return 2 * torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


def transformers_probabilities(logits, options):
    warpers = [transformers.TemperatureLogitsWarper(options.temperature)]
    if options.top_k:
        warpers.append(transformers.TopKLogitsWarper(options.top_k))
    warpers += [transformers.TopPLogitsWarper(options.top_p), transformers.MinPLogitsWarper(options.min_p)]
    return transformers.LogitsProcessorList(warpers)(None, logits[None].double())[0].softmax(-1).float()


@given(st.lists(any_options, min_size=1, max_size=4), st.integers(0, 1000))
def test_the_filters_leave_what_transformers_leave(batch, seed):
    logits = random_logits(len(batch), seed)
    all_weights = sampling_kernels.weights(logits, [sampling_params(options, 0) for options in batch])
    for weights, row, options in zip(all_weights, logits, batch, strict=True):
        expected = transformers_probabilities(row, options)
        torch.testing.assert_close(weights / weights.sum(), expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("build", library.available())
@given(
    batch=st.lists(any_options, min_size=1, max_size=4),
    seed=st.integers(0, 1000),
    width=st.sampled_from([1, 37, 1000, 5003]),
    with_ties=st.booleans(),
)
def test_the_native_kernel_samples_what_torch_samples(build, batch, seed, width, with_ties):
    logits = random_logits(len(batch) + 1, seed, width)
    if with_ties:
        logits = (4 * logits).round() / 4
    logits[:, 1::7] = -torch.inf
    params = [sampling_kernels.SamplingParams(0), *(sampling_params(options, seed) for options in batch)]
    assert torch.equal(
        sampling_kernels.sample_natively(library.load(build), logits, params),
        sampling_kernels.sample_in_torch(logits, params),
    )


@pytest.mark.parametrize("build", library.available())
def test_the_native_kernel_is_greedy_where_the_temperature_is_not_a_number(build):
    logits = random_logits(1, 0, width=37)
    sampled = sampling_kernels.sample_natively(library.load(build), logits, [SamplingParams(torch.nan)])
    assert sampled.tolist() == [logits.argmax()]


@given(st.lists(any_options, min_size=2, max_size=4), st.integers(0, 1000))
def test_a_sample_does_not_depend_on_its_batch(batch, seed):
    logits = random_logits(len(batch), seed)
    rows = [SamplingRow(options, [1] * (3 + index), 1) for index, options in enumerate(batch)]
    alone = [sample(row_logits[None].clone(), [row])[0] for row_logits, row in zip(logits, rows, strict=True)]
    assert sample(logits, rows) == alone


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_samples_follow_the_distribution(varied):
    logits = torch.tensor([1.0, 0.0, -torch.inf, 2.0, -1.0])
    count = 4000
    if varied == "seed":
        rows = [SamplingRow(Sampling(seed=seed), [0], 1) for seed in range(count)]
    else:
        rows = [SamplingRow(Sampling(seed=7), [0] * length, 1) for length in range(1, count + 1)]
    shares = torch.tensor(sample(logits.repeat(count, 1), rows)).bincount(minlength=5) / count
    torch.testing.assert_close(shares, logits.softmax(0), atol=0.025, rtol=0)
    assert shares[2] == 0


def test_the_repetition_penalty_is_transformers():
    logits = random_logits(1, 0, width=20)
    tokens = [3, 4, 4, 9, 11, 12]
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([tokens]), logits.clone())
    row = SamplingRow(Sampling(temperature=0, repetition_penalty=1.7), tokens, 3)
    assert sample(logits, [row]) == [expected.argmax()]
    torch.testing.assert_close(logits, expected)


def test_presence_and_frequency_count_the_answer_alone():
    logits = torch.zeros(1, 4)
    options = Sampling(temperature=0, presence_penalty=0.5, frequency_penalty=0.25)
    sample(logits, [SamplingRow(options, [0, 0, 1, 2, 2, 2], prompt_length=2)])
    assert logits.tolist() == [[0, -0.75, -1.25, 0]]


@pytest.mark.parametrize("penalty", [1e-300, 1e-30, 1e30, 1e300])
@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-5, 2])
def test_extreme_options_give_a_token_and_spare_the_next_row(penalty, temperature):
    logits = torch.tensor([[5.0, 0.0, -3.0, 1.0], [0.0, 0.0, 90.0, 0.0]])
    extreme = Sampling(temperature=temperature, repetition_penalty=penalty, top_p=0.5)
    first, second = sample(logits, [SamplingRow(extreme, [0, 1, 2], 1), SamplingRow(Sampling(top_p=0.5), [0], 1)])
    assert first in ({0} if penalty < 1 else {0, 1, 3})
    assert second == 2


def samplers():
    native = [partial(sampling_kernels.sample_natively, library.load(build)) for build in library.available()]
    return [sampling_kernels.sample_in_torch, *native]


@pytest.mark.parametrize("width", [3, 211])
@pytest.mark.parametrize("params", [SamplingParams(0), SamplingParams(1), SamplingParams(0.7, 5, 0.5, 0.1, 0.99)])
def test_a_row_without_a_finite_top_has_no_token_and_a_stray_nan_is_never_chosen(width, params):
    logits = torch.full((5, width), -torch.inf)
    logits[0] = torch.nan
    logits[2, 1] = torch.inf
    logits[3:, 1] = 0
    logits[3, [0, -1]] = torch.nan
    for sampler in samplers():
        assert sampler(logits, [params] * 5).tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 1, 1]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_penalty_does_not_hide_logits_that_are_not_finite(value):
    options = Sampling(temperature=0, repetition_penalty=1.5)
    assert sample(torch.full((1, 4), value), [SamplingRow(options, [0, 1, 2, 3], 1)]) == [NO_TOKEN]


def test_logits_that_are_not_numbers_spare_the_next_row():
    logits = torch.tensor([[torch.nan] * 4, [0.0, 0.0, 90.0, 0.0]])
    assert sample(logits, [SamplingRow(Sampling(top_p=0.5), [0], 1)] * 2)[1] == 2
