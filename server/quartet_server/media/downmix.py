"""Mixes channels to one, without letting a channel that is wired the wrong way round cancel another."""

import math

import numpy as np
from numpy.typing import NDArray

_MEMORY_SECONDS = 0.5  # speech is so much louder than its pauses that this carries the polarity across them
_CANCELLED_SHARE = 0.5  # the sum of unrelated channels keeps all of their power, and that of like ones gains


class Downmix:
    """Follows one stream. Its result is the plain mean for as long as that keeps the channels' sound."""

    def __init__(self) -> None:
        self._covariance: NDArray[np.float64] = np.zeros((1, 1))

    def mix(self, channels: NDArray[np.float32], rate: int) -> NDArray[np.float32]:
        """Takes the stream's next samples as [time, channels], and may overwrite them."""
        if channels.shape[1] > 1:
            centred = channels - channels.mean(axis=0)
            fading = math.exp(-len(channels) / (rate * _MEMORY_SECONDS))
            self._covariance = fading * self._covariance + centred.T @ centred
            if _cancels(self._covariance):
                channels *= _polarities(self._covariance)
        mean: NDArray[np.float32] = channels.mean(axis=1, dtype=np.float32)
        return mean


def _cancels(covariance: NDArray[np.float64]) -> bool:
    return bool(covariance.sum() < _CANCELLED_SHARE * covariance.trace())


def _polarities(covariance: NDArray[np.float64]) -> NDArray[np.float32]:
    """Gives each channel in turn the sign with which it adds to those before it."""
    signs = np.zeros(len(covariance), np.float32)
    for channel, row in enumerate(covariance):
        signs[channel] = -1 if row @ signs < 0 else 1
    return signs
