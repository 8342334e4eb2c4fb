"""The times of a transcript's tokens, against those that transformers finds."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from quartet_server.contract.roles import Role
from quartet_server.engine.generation.alignment import first_columns
from quartet_server.engine.kvcache.transfer import pack_embedding
from quartet_server.kernels.choice import select_backend
from quartet_server.wire.messages import MediaRef, TranscriptionOptions
from tests.support.engine import Engine, generation, load_decoder, torch_backend
from tests.support.families import WHISPER_END, WHISPER_START, check_whisper_alignment, load_encoder, save_whisper

TIMED = generation(
    [WHISPER_START], 30, media=[MediaRef("key", 1500)], transcription=TranscriptionOptions(aligned_ticks=400)
)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (30, 7), (20, 200)])
def test_the_path_is_that_of_transformers(shape):
    scores = np.random.default_rng(0).standard_normal(shape)
    rows, columns = _dynamic_time_warping(-scores)
    assert first_columns(scores) == [columns[rows == row][0] for row in range(len(scores))]


@pytest.mark.parametrize("options", [{}, {"prompt_lookup": True}], ids=["plain", "speculating"])
def test_tokens_are_timed_as_in_transformers(tmp_path, options):
    check_whisper_alignment(tmp_path, torch_backend(page_size=16, step_tokens=8), **options)


def test_tokens_are_timed_on_the_native_kernels(tmp_path):
    check_whisper_alignment(tmp_path, select_backend(torch.device("cpu"), None, torch.float32))


def test_tokens_are_timed_between_overlapped_steps(tmp_path):
    check_whisper_alignment(tmp_path, torch_backend(page_size=16, step_tokens=8, asynchronous=True))


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """A decoder that takes four rows at a time, and what to feed it."""
    folder = tmp_path_factory.mktemp("whisper")
    save_whisper(folder)
    backend = torch_backend(step_tokens=4)
    with torch.inference_mode():
        (embedding,) = load_encoder(folder, Role.AUDIO, backend).encode([{"spectrum": torch.randn(80, 3000)}])
    return load_decoder(folder, backend), [pack_embedding(embedding)]


def test_other_streams_go_on_while_a_transcript_is_timed(whisper):
    decoder, feed = whisper
    engine = Engine(decoder)
    engine.start(0, TIMED, feed=feed)
    engine.start(1, replace(TIMED, max_tokens=60, transcription=TranscriptionOptions()), feed=feed)
    steps = 0
    while len(engine.answer(0)) < 30:
        engine.step()
        steps += 1
    assert steps > 30 + 26 // 4
    assert len(engine.answer(1)) == steps


def test_a_transcription_that_is_lost_while_it_is_timed_gets_the_same_times(whisper):
    decoder, feed = whisper
    engine = Engine(decoder)
    engine.start(0, TIMED, feed=feed)
    engine.run()
    engine.start(1, TIMED, feed=feed)
    engine.run(steps=32)
    engine.cancel(1)
    assert len(engine.answer(1)) == 29
    assert not engine.step()
    engine.start(2, replace(TIMED, generated=engine.answer(1)), feed=feed)
    engine.run()
    assert engine.events[2][-1].ticks == engine.events[0][-1].ticks != []
    assert engine.generator.stats.kv_pages_used == 0


@pytest.mark.parametrize("heads", [None, [[1, 0], [7, 1]], [3]], ids=["none", "a teacher's", "malformed"])
def test_a_checkpoint_without_alignment_heads_of_its_own_refuses(tmp_path, heads):
    config = save_whisper(tmp_path).generation_config
    config.alignment_heads = heads
    config.save_pretrained(tmp_path)
    engine = Engine(load_decoder(tmp_path, torch_backend()), end_tokens={WHISPER_END})
    engine.start(0, TIMED)
    assert engine.failure(0).status == 400
    assert "alignment_heads" in engine.failure(0).message
