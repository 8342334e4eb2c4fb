"""Asks a model's processor which frames of a video it samples, and how they stand in a prompt."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.video_utils import VideoMetadata

from quartet_server.engine.encoder import Tile
from quartet_server.engine.generation.mrope import grid_positions
from quartet_server.media.image_plan import Size
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.generic.processing import load_processor
from quartet_server.models.video.processors import Resize, load_video_processor, resizes
from quartet_server.wire.messages import Grid, MediaRef, VideoOptions

DEFAULT_FPS = 2.0
"""For a model whose files name no rate, of which transformers would take every frame."""


@dataclass(frozen=True)
class VideoLayout:
    """One video, as the model takes it."""

    units: list[list[int]]
    """The numbers of each unit's frames."""
    resizes: list[Resize]
    placeholder: str
    token: int
    """The token of the placeholder that each embedding row replaces."""
    rows: int
    """In each unit's embedding."""
    grids: Sequence[Grid | None]
    """One for each unit."""


class VideoPrompter:
    """A model's processor, with its video processor. It raises `ValueError` for a video that it cannot lay out."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._processor = load_processor(checkpoint)
        self._frames = self._processor.video_processor = load_video_processor(checkpoint)
        self._positions = _position_finder(checkpoint.config)
        self.unit_frames: int = getattr(self._frames, "temporal_patch_size", 1)
        self.template_token = self._find_template_token()
        """What the placeholder replaces in the text that the chat template writes."""

    def _find_template_token(self) -> str:
        """Some processors also take away the marks that a template puts around the token, and mark each frame."""
        processor = self._processor
        token: str = processor.video_token
        start, end = (getattr(processor, f"vision_{side}_token", "") for side in ("start", "end"))
        (text,), _ = processor.get_text_with_replacements([start + token + end], videos_replacements=[""])
        return token if text else start + token + end

    def sample(self, count: int, rate: float, options: VideoOptions) -> list[int]:
        """Returns the numbers of the frames to show the model, of a video that has `count` at this `rate`.

        The model's own rule chooses them, unless the request says how many, or the rule fails or gives too many.
        """
        wanted = options.frames or int(count / rate * (options.fps or 0))
        goes_by_count = self._frames.num_frames and not self._frames.fps
        if not (options.frames or (options.fps and goes_by_count)):
            fps = None if goes_by_count else min(options.fps or self._frames.fps or DEFAULT_FPS, rate)
            frames = self._sample_by_own_rule(count, rate, fps)
            if 0 < len(frames) <= options.most_frames:
                return frames
            wanted = len(frames) or count
        wanted = max(1, min(wanted, count, options.most_frames))
        return [int(frame) for frame in np.linspace(0, count - 1, wanted).round()]

    def _sample_by_own_rule(self, count: int, rate: float, fps: float | None) -> list[int]:
        """Returns no frames if the video is too short for the rule."""
        try:
            frames = self._frames.sample_frames(VideoMetadata(count, rate, duration=count / rate), fps=fps)
        except (ValueError, ZeroDivisionError):
            return []
        return [min(int(frame), count - 1) for frame in frames]

    def layout(self, count: int, rate: float, size: Size, frames: list[int]) -> VideoLayout:
        """Lays out the sampled `frames` of a video. No pixel is needed."""
        frames = frames + frames[-1:] * (self.unit_frames - len(frames))
        width, height = size
        metadata = VideoMetadata(count, rate, width, height, count / rate, frames_indices=list(frames))
        no_pixels = torch.empty(len(frames), 3, height, width, dtype=torch.uint8, device="meta")
        noted: list[Resize] = []
        resizes.set(noted)
        try:
            inputs = self._process(no_pixels, metadata)
        finally:
            resizes.set([])
        frames += frames[-1:] * (-len(frames) % self.unit_frames)
        units = [frames[start : start + self.unit_frames] for start in range(0, len(frames), self.unit_frames)]
        ids = inputs["input_ids"][0]
        token = self._row_token(ids)
        places = (ids == token).nonzero()[:, 0]
        if not len(places) or len(places) % len(units):
            raise ValueError("its frames do not have equally many tokens")
        places = places.view(len(units), -1)
        placeholder = inputs["text_replacement_offsets"][0][0]["replacement"]
        return VideoLayout(units, noted, placeholder, token, places.shape[1], self._grids(inputs, places))

    def inputs(self, frames: Tensor) -> tuple[Tile, Tensor]:
        """Returns the model's inputs for a video of these frames, which have their last size, and the rows' places."""
        metadata = VideoMetadata(len(frames), 1.0, duration=len(frames), frames_indices=list(range(len(frames))))
        inputs = self._process(frames, metadata, do_resize=False)
        ids = inputs["input_ids"][0]
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        return tensors, (ids == self._row_token(ids)).nonzero()[:, 0]

    def _process(self, frames: Tensor, metadata: Any, **options: Any) -> Any:
        return self._processor(
            text=[self._processor.video_token],
            videos=[frames],
            video_metadata=[metadata],
            do_sample_frames=False,
            input_data_format="channels_first",
            add_special_tokens=False,
            padding=False,
            return_text_replacement_offsets=True,
            return_tensors="pt",
            **options,
        )

    def _row_token(self, ids: Tensor) -> int:
        """Some models show a frame with their token for images."""
        processor = self._processor
        video, image = map(processor.tokenizer.added_tokens_encoder.get, (processor.video_token, processor.image_token))
        return int(video if video is not None and video in ids else image)

    def _grids(self, inputs: Any, places: Tensor) -> Sequence[Grid | None]:
        """Reads each unit's grid off the model's own positions, and checks that the engine would give the same ones."""
        if self._positions is None:
            return [None] * len(places)
        accepted = inspect.signature(self._positions).parameters
        positions = self._positions(**{name: value for name, value in inputs.items() if name in accepted})[0][-3:, 0]
        grids: list[Grid] = []
        for unit in places:
            time, top, left = positions[:, unit[0]].tolist()
            _, bottom, right = positions[:, unit[-1]].tolist()
            goes_on = bool(grids) and top == positions[1, places[len(grids) - 1, 0]]
            sides = (int(bottom - top) + 1, int(right - left) + 1)
            grids.append((int(time - top), *sides) if goes_on else sides)
        references = [MediaRef("", places.shape[1], grid=grid) for grid in grids]
        ours = grid_positions(positions.shape[1], references, places.tolist())
        if ours is None or not np.array_equal(ours[:, :-1], positions.numpy()):
            raise ValueError("it gives frames positions of a kind that Quartet lacks")
        return grids


def _position_finder(config: Any) -> Any:
    """Returns the model's `get_rope_index`, if it has one. That needs the config, and none of the model's modules."""
    model_class = transformers.MODEL_MAPPING[type(config)]
    if not hasattr(model_class, "get_rope_index"):
        return None
    model = model_class.__new__(model_class)
    nn.Module.__init__(model)
    model.config = config
    return model.get_rope_index
