"""Tells whether anyone speaks in a stretch of sound, at whatever level it was recorded.

Silero's detector takes the start of a hum, or a low note, for a syllable. What tells them apart is that a voice glides
and an instrument holds its pitch. So the sound is also heard with every held pitch taken out.

| The detector                                                          | This finds                 |
|-----------------------------------------------------------------------|----------------------------|
| is sure for half a second, of sound that glides                       | Nearly all speech, at once |
| is nearly sure for half a second, without the held pitches            | Speech under louder music  |
| hears a syllable both with and without them, in sound that glides     | One short or noisy word    |
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from quartet_server.media.audio import Samples
from quartet_server.media.voice_activity import FRAME_SAMPLES, VoiceDetector

WORKING_BYTES = 24 << 20
"""The most that `has_speech` holds for 30 seconds, with the detector's own memory."""

_PHRASE_FRAMES = 16  # half a second
_SURE_PROBABILITY = 0.97
_PHRASE_PROBABILITY = 0.92
_WORD_FRAMES = 4  # the vowel of a short word
_WORD_PROBABILITY = 0.55
_LEAST_GLIDING_SHARE = 0.07  # of the power. Notes have up to 0.04, and speech from 0.12.
_PIECE_SAMPLES = 32 * FRAME_SAMPLES  # after each piece, the search may end
_MARGIN_SAMPLES = 8 * FRAME_SAMPLES  # the detector lags, so a word at the very end needs silence behind it

_LEVEL = 0.15  # the RMS that the loudest frame nearby is brought to
_LEVEL_REACH_FRAMES = 48  # beyond this, a bang does not make the speech seem faint
_LEAST_RMS = 2e-5  # under one step of 16 bits

_FFT_SAMPLES = 1024
_HOPS_PER_FFT = 4
_HELD_HOPS = 12  # a pitch that lasts this long, about 0.2 seconds, is held
_BLOCK_SAMPLES = 64 * _FFT_SAMPLES
_BLOCK_REACH_SAMPLES = (_HELD_HOPS // _HOPS_PER_FFT + 1) * _FFT_SAMPLES  # nothing further off changes a sample
_HELD_WEIGHT = 2  # a struck note starts louder than the level that it holds
_MASKING_RMS = 0.003  # this much noise covers what is left of a note


def has_speech(samples: Samples) -> bool:
    """Takes mono samples at 16 kHz. Clear speech is found in its first second or two, and the rest is not heard."""
    levelled = _levelled(samples)
    if not levelled.any():
        return False
    detector = VoiceDetector()
    probabilities: list[float] = []
    for start in range(0, len(levelled), _PIECE_SAMPLES):
        probabilities += detector.push(levelled[start : start + _PIECE_SAMPLES])
        first_frame = max(0, start // FRAME_SAMPLES - _PHRASE_FRAMES)
        if _means(probabilities[first_frame:], _PHRASE_FRAMES).max() >= _SURE_PROBABILITY:
            recent = levelled[first_frame * FRAME_SAMPLES : start + _PIECE_SAMPLES]
            if _without_held_pitches(np.pad(recent, _FFT_SAMPLES)).var() >= _LEAST_GLIDING_SHARE * recent.var():
                return True
    if _means(probabilities, _WORD_FRAMES).max() < _WORD_PROBABILITY:
        return False

    gliding = _without_held_pitches(levelled)
    masking = _MASKING_RMS * np.random.default_rng(0).standard_normal(len(gliding), np.float32)
    second_opinion = VoiceDetector().push(gliding + masking)
    if _means(second_opinion, _PHRASE_FRAMES).max() >= _PHRASE_PROBABILITY:
        return True
    is_syllable = _means(np.minimum(probabilities, second_opinion), _WORD_FRAMES) >= _WORD_PROBABILITY
    glides = _powers(gliding) > _LEAST_GLIDING_SHARE * _powers(levelled)
    return bool((is_syllable & glides).any())


def _means(by_frame: ArrayLike, frames: int) -> NDArray[np.float64]:
    """Returns, for each frame, the mean over this many that end with it."""
    values = np.asarray(by_frame, np.float64)
    means: NDArray[np.float64] = np.convolve(values, np.ones(frames))[: len(values)] / frames
    return means


def _powers(samples: Samples) -> NDArray[np.float64]:
    """Returns the power of the sound that leads up to each frame. The detector's answer lags behind that sound."""
    return _means(samples.reshape(-1, FRAME_SAMPLES).var(axis=1), 2 * _WORD_FRAMES)


def _levelled(samples: Samples) -> Samples:
    """Returns whole frames at an even level and without a constant offset, between two margins of silence."""
    levelled = np.zeros(len(samples) + -len(samples) % FRAME_SAMPLES + 2 * _MARGIN_SAMPLES, np.float32)
    if len(samples):
        levelled[_MARGIN_SAMPLES:][: len(samples)] = samples - samples.mean()
    frames = levelled.reshape(-1, FRAME_SAMPLES)
    loudness = np.pad(frames.std(axis=1), _LEVEL_REACH_FRAMES)
    nearby = sliding_window_view(loudness, 2 * _LEVEL_REACH_FRAMES + 1).max(axis=1)
    frames *= np.where(nearby > _LEAST_RMS, _LEVEL / nearby.clip(min=_LEAST_RMS), 0)[:, None]
    return levelled


def _without_held_pitches(samples: Samples) -> Samples:
    """Takes whole frames. It works on a block at a time, since the spectra are 25 times as large as the samples."""
    blocks = []
    for start in range(0, len(samples), _BLOCK_SAMPLES):
        first = max(0, start - _BLOCK_REACH_SAMPLES)
        block = _subtract_held_levels(samples[first : start + _BLOCK_SAMPLES + _BLOCK_REACH_SAMPLES])
        blocks.append(block[start - first :][:_BLOCK_SAMPLES])
    return np.concatenate(blocks)


def _subtract_held_levels(samples: Samples) -> Samples:
    """Subtracts from each frequency the level that it keeps for `_HELD_HOPS`, and gives as many samples back."""
    hop = _FFT_SAMPLES // _HOPS_PER_FFT
    taper = np.hanning(_FFT_SAMPLES + 1)[:-1].astype(np.float32)
    spectrum = np.fft.rfft(sliding_window_view(samples, _FFT_SAMPLES)[::hop] * taper)
    spectrum *= _unheld_shares(np.abs(spectrum))
    pieces = np.fft.irfft(spectrum)
    pieces *= taper * hop / np.square(taper).sum()
    result = np.zeros_like(samples)
    for part in range(_HOPS_PER_FFT):
        result.reshape(-1, hop)[part : part + len(pieces)] += pieces[:, part * hop : (part + 1) * hop]
    return result


def _unheld_shares(magnitudes: Samples) -> Samples:
    """Takes [hops, frequencies], and returns the share of each that is to stay."""
    padded = np.pad(magnitudes, ((_HELD_HOPS - 1, _HELD_HOPS - 1), (0, 0)))
    lowest = sliding_window_view(padded, _HELD_HOPS, axis=0).min(axis=-1)
    held = sliding_window_view(lowest, _HELD_HOPS, axis=0).max(axis=-1)
    held /= magnitudes + 1e-9
    shares: Samples = (1 - _HELD_WEIGHT * held).clip(min=0)
    return shares
