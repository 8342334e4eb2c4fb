"""Generating speech: a talker gives a frame's latent where a chat model gives a token."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from quartet_server.engine.decoder import Decoder
from quartet_server.engine.generation.sampler import Choice
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Tokens

SPEAKING, ENDED = 0, 1  # a frame's id


class Talker(Decoder):
    """Its `forward` returns hidden states. The rest runs on the leading rank alone."""

    latent_size: int
    voice_token: int
    least_frames: int
    """Speech is not taken to end before these."""

    @abstractmethod
    def voice(self, name: str) -> Tensor | tuple[Tensor, Tensor]:
        """The embeddings of its rows, or their keys and values as a pool exports them."""

    @abstractmethod
    def sample_latents(self, hidden: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """For each row: its next latent, and whether speech ends with it."""

    @abstractmethod
    def embed(self, latents: Tensor) -> Tensor: ...


def noise(seed: int, frame: int, size: int) -> Tensor:
    """It depends on nothing else, so neither a batch nor a move to another pod changes it."""
    return torch.from_numpy(np.random.default_rng([seed % 2**64, frame]).standard_normal(size, dtype=np.float32))


def unpack_latents(latents: list[bytes], size: int) -> Tensor:
    if any(len(latent) != 4 * size for latent in latents):
        raise ServingError(400, f"A latent must have {size} values.")
    return torch.from_numpy(np.frombuffer(b"".join(latents), "<f4").astype(np.float32)).view(-1, size)


class FrameSampler:
    def __init__(self, talker: Talker) -> None:
        self._talker = talker

    def begin(self, sequence: Sequence) -> None:
        generation, talker = sequence.generation, self._talker
        if generation.speech is None or len(generation.latents) != len(generation.generated):
            raise ServingError(400, "Speech needs a voice, and a latent for each frame that it has.")
        voice = talker.voice(generation.speech.voice)
        places = [place for place, token in enumerate(generation.prompt) if token == talker.voice_token]
        if len(places) != (rows := len(voice) if isinstance(voice, Tensor) else voice[0].shape[1]):
            raise ServingError(400, f"The prompt has places for {len(places)} rows of a voice that has {rows}.")
        if isinstance(voice, Tensor):
            sequence.inputs.update(zip(places, voice, strict=True))
        else:
            sequence.preset = voice
        if generation.latents:
            frames = talker.embed(unpack_latents(generation.latents, talker.latent_size))
            sequence.inputs.update(enumerate(frames, sequence.prompt_length))

    def choose(self, sequences: list[Sequence], outputs: Tensor) -> Choice:
        talker = self._talker
        noises = [noise(it.generation.sampling.seed, it.produced, talker.latent_size) for it in sequences]
        latents, ends = talker.sample_latents(outputs, torch.stack(noises))
        rows = latents.float().cpu().numpy().astype("<f4")
        frames: list[Tokens | ServingError] = [
            Tokens([ENDED if end and it.produced >= talker.least_frames else SPEAKING], latents=[row.tobytes()])
            for it, row, end in zip(sequences, rows, ends.tolist(), strict=True)
        ]
        return Choice(lambda: frames)

    def take(self, sequence: Sequence, chosen: Tokens) -> bool:
        (frame,) = self._talker.embed(unpack_latents(chosen.latents, self._talker.latent_size))
        sequence.inputs = {len(sequence.tokens) - 1: frame}
        assert sequence.generation.speech is not None
        return ENDED in sequence.tokens[sequence.prompt_length : len(sequence.tokens) - sequence.generation.speech.tail]
