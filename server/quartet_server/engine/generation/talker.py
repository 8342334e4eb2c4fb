"""Generating speech: a talker gives a frame's latent where a chat model gives a token.

A frame still has a token id, so that it can be scheduled like one, but the id says only whether the speech has ended.
The next step's input is the embedding of the latent.
"""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from quartet_server.engine.decoder import Decoder
from quartet_server.engine.generation.sampler import SampledTokens
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.engine.runner import not_finite
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Tokens

# The two ids that a frame can have.
SPEAKING = 0
ENDED = 1


class Talker(Decoder):
    """A decoder of speech, whose `forward` returns hidden states. The methods here run on the leading rank alone."""

    latent_size: int
    voice_token: int
    """The prompt's token that each row of a voice replaces."""
    min_frames: int
    """Speech is not taken to end before it has this many frames."""

    @abstractmethod
    def voice(self, name: str) -> Tensor | tuple[Tensor, Tensor]:
        """Returns a voice: the embeddings of its rows, or their keys and values as a pool exports them."""

    @abstractmethod
    def sample_latents(self, hidden: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Returns for each row its next latent, and whether the speech ends with it."""

    @abstractmethod
    def embed(self, latents: Tensor) -> Tensor:
        """Returns the input embedding of each latent."""


def noise(seed: int, frame: int, size: int) -> Tensor:
    """Returns a frame's noise. It depends on nothing else, so neither a batch nor a move to another pod changes it."""
    generator = np.random.default_rng([seed % 2**64, frame])
    return torch.from_numpy(generator.standard_normal(size, dtype=np.float32))


def unpack_latents(latents: list[bytes], size: int) -> Tensor:
    """Returns [frames, size] from latents as they are sent, in little-endian float32."""
    if any(len(latent) != 4 * size for latent in latents):
        raise ServingError(400, f"A latent must have {size} values.")
    values = np.frombuffer(b"".join(latents), "<f4").astype(np.float32)
    return torch.from_numpy(values).view(-1, size)


class FrameSampler:
    """The `Sampler` of a talker."""

    def __init__(self, talker: Talker) -> None:
        self._talker = talker

    def prepare(self, sequence: Sequence) -> None:
        """Gives a sequence its voice and, if it is resumed, the embeddings of the frames that it has."""
        generation = sequence.generation
        talker = self._talker
        if generation.speech is None or len(generation.latents) != len(generation.generated):
            raise ServingError(400, "Speech needs a voice, and a latent for each frame that it has.")
        voice = talker.voice(generation.speech.voice)
        voice_rows = len(voice) if isinstance(voice, Tensor) else voice[0].shape[1]
        voice_indices = [index for index, token in enumerate(generation.prompt) if token == talker.voice_token]
        if len(voice_indices) != voice_rows:
            message = f"The prompt has places for {len(voice_indices)} rows of a voice that has {voice_rows}."
            raise ServingError(400, message)
        if isinstance(voice, Tensor):
            sequence.speech_embeddings.update(zip(voice_indices, voice, strict=True))
        else:
            sequence.preset_kv = voice
        if generation.latents:
            embeddings = talker.embed(unpack_latents(generation.latents, talker.latent_size))
            sequence.speech_embeddings.update(enumerate(embeddings, sequence.prompt_length))

    def sample(self, sequences: list[Sequence], outputs: Tensor) -> SampledTokens:
        talker = self._talker
        noises = [
            noise(sequence.generation.sampling.seed, sequence.produced, talker.latent_size) for sequence in sequences
        ]
        latents, ends = talker.sample_latents(outputs, torch.stack(noises))
        host_latents = latents.float().cpu().numpy().astype("<f4")
        frames: list[Tokens | ServingError] = []
        for sequence, latent, would_end in zip(sequences, host_latents, ends.tolist(), strict=True):
            frame_id = ENDED if would_end and sequence.produced >= talker.min_frames else SPEAKING
            frame = Tokens([frame_id], latents=[latent.tobytes()])
            frames.append(frame if np.isfinite(latent).all() else not_finite("frames of speech"))
        return SampledTokens(lambda: frames)

    def accept(self, sequence: Sequence, token: Tokens) -> bool:
        """Makes the frame the next step's input. Speech goes on for `tail` frames after the first that ends it."""
        (embedding,) = self._talker.embed(unpack_latents(token.latents, self._talker.latent_size))
        sequence.speech_embeddings = {len(sequence.tokens) - 1: embedding}
        assert sequence.generation.speech is not None
        tail_start = len(sequence.tokens) - sequence.generation.speech.tail
        return ENDED in sequence.tokens[sequence.prompt_length : tail_start]
