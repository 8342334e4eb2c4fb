"""Adds video to a model's vision encoder."""

import math
from dataclasses import replace
from functools import partial
from typing import Protocol, cast

import msgspec
import torch
from PIL.Image import Resampling
from torch import Tensor

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import EmbeddingTiles, Encoder, EncoderInputs, Tile
from quartet_server.media.image_plan import shrunk_size
from quartet_server.media.preparation import KeepGoing, Preparation
from quartet_server.media.video import VideoIndex, decode_frames, invalid_video, read_index, upright_size
from quartet_server.media.video_plan import check_work, decoding_cost, most_frame_pixels, reading_cost
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.families.image_towers import most_pixels
from quartet_server.models.family import Family
from quartet_server.models.video.layout import VideoLayout, VideoPrompter
from quartet_server.models.video.processors import Resize, has_video_processor
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import Card, Encode, TwoWay, VideoOptions

_FRAMES = "frames"
"""The one tensor of a video's tile: a unit's frames at their last size, as bytes. They become floats at their turn."""
_PIXELS_PER_SLOT = 1024 * 1024
_SAMPLE_SIZE = (160, 120)
_SAMPLE_UNITS = 3


class FrameEncoder(Encoder, Protocol):
    """A vision encoder whose tower also takes the frames of a video."""

    two_way: TwoWay | None
    keeps_frames_apart: bool
    """Whether the tower is known to encode each unit of a video alone. If not, that is tried as it loads."""

    def encode_frames(self, videos: list[tuple[Tile, Tensor]], /) -> list[Tensor]:
        """Takes, for each video, what the model's processor makes of it, and the places of its rows in that prompt."""


def with_video(family: Family, checkpoint: Checkpoint, template: str | None = None) -> Family:
    """Lets a family whose vision encoder is a `FrameEncoder` take video, or else adds a note that says why it cannot.

    `template` replaces the chat template in conversations with a video.
    """
    vision = family.encoders.get(Role.VISUAL)
    if vision is None or not has_video_processor(checkpoint):
        return family
    try:
        prompter = VideoPrompter(checkpoint)
        frames = list(range(_SAMPLE_UNITS * prompter.unit_frames))
        prompter.layout(len(frames), 1.0, _SAMPLE_SIZE, frames)
    except Exception as error:  # a processor fails in its own way where it needs more than it is given here
        reason = error if type(error) is ValueError else "its processor for video cannot be run without torchvision"
        noted = replace(vision, notes=[*vision.notes, f"It takes no video, since {str(reason).rstrip('.')}."])
        return replace(family, encoders={**family.encoders, Role.VISUAL: noted})

    def card(fingerprint: str, context: int) -> Card:
        plain = family.card(fingerprint, context)
        return msgspec.structs.replace(plain, video_token=prompter.template_token, video_template=template)

    def load(weights: Weights) -> Encoder:
        return VideoEncoder(cast(FrameEncoder, vision.load(weights)), prompter)

    return replace(family, encoders={**family.encoders, Role.VISUAL: replace(vision, load=load)}, card=card)


class VideoEncoder:
    """Plans and encodes videos, and passes images on to the encoder that it wraps."""

    def __init__(self, images: FrameEncoder, prompter: VideoPrompter) -> None:
        self.images = images
        self._prompter = prompter
        self.weight_bytes = images.weight_bytes
        self._keeps_units_apart = images.keeps_frames_apart or self._try_units_apart()

    def _try_units_apart(self) -> bool:
        """Tells whether a unit's embedding is the same after another unit as it is alone."""
        count = self._prompter.unit_frames
        layout = self._prompter.layout(count, 1.0, _SAMPLE_SIZE, list(range(count)))
        width, height = layout.resizes[-1][:2] if layout.resizes else _SAMPLE_SIZE
        noise = torch.randint(256, (2 * count, 3, height, width), generator=torch.Generator().manual_seed(0)).byte()
        both, alone = self.images.encode_frames([self._prompter.inputs(noise), self._prompter.inputs(noise[count:])])
        if len(both) != 2 * len(alone):
            return False
        tolerance = max(1e-3, 8 * torch.finfo(alone.dtype).eps)
        return bool((both[len(alone) :] - alone).float().norm() <= tolerance * alone.float().norm())

    def plan(self, request: Encode, most_bytes: int, keep_going: KeepGoing) -> Preparation[EncoderInputs]:
        if request.kind != "video":
            return self.images.plan(request, most_bytes, keep_going)
        if not self._keeps_units_apart:
            raise invalid_video("The model takes no video here, since its tower mixes the frames of one.")
        return Preparation(reading_cost(request.data, most_bytes), partial(self._plan_share, request, most_bytes))

    def _plan_share(
        self, request: Encode, most_bytes: int, keep_going: KeepGoing
    ) -> EncoderInputs | Preparation[EncoderInputs]:
        options = request.video or VideoOptions()
        index = read_index(request.data, min(request.pixel_limit, most_frame_pixels(most_bytes)), keep_going)
        sampled = self._prompter.sample(len(index), index.rate, options)
        check_work(index, sampled, options.megapixel_limit)
        size = shrunk_size(upright_size(request.data, index, keep_going), most_pixels(request))
        try:
            layout = self._prompter.layout(len(index), index.rate, size, sampled)
        except ValueError as error:
            raise invalid_video(f"The model's processor refuses the video: {error}") from error
        layout = replace(_share_of(layout, options), resizes=[Resize(*size, Resampling.BICUBIC), *layout.resizes])
        if not layout.units:
            return EncoderInputs([])
        frames = [frame for unit in layout.units for frame in unit]
        cost = decoding_cost(index, frames, [resize[:2] for resize in layout.resizes], most_bytes)
        return Preparation(cost, partial(self._decode, request.data, index, layout))

    def _decode(self, data: bytes, index: VideoIndex, layout: VideoLayout, keep_going: KeepGoing) -> EncoderInputs:
        width, height, _ = layout.resizes[-1]
        count = self._prompter.unit_frames
        tiles = [torch.empty(count, 3, height, width, dtype=torch.uint8) for _ in layout.units]
        frames = [frame for unit in layout.units for frame in unit]
        for places, decoded in decode_frames(data, index, frames, keep_going):
            pixels = torch.from_numpy(decoded).permute(2, 0, 1)[None]
            for resize in layout.resizes:
                pixels = resize(pixels)
            for place in places:
                tiles[place // count][place % count] = pixels[0]
        slots = math.ceil(width * height / _PIXELS_PER_SLOT)
        units = [
            EmbeddingTiles([{_FRAMES: tile}], layout.rows, grid, slots, self.images.two_way)
            for tile, grid in zip(tiles, layout.grids, strict=True)
        ]
        return EncoderInputs(units, layout.token, layout.placeholder)

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        images = [tile for tile in tiles if _FRAMES not in tile]
        units = [self._prompter.inputs(tile[_FRAMES].cpu()) for tile in tiles if _FRAMES in tile]
        of_images = iter(self.images.encode(images) if images else ())
        of_units = iter(self.images.encode_frames(units) if units else ())
        return [next(of_units if _FRAMES in tile else of_images) for tile in tiles]


def _share_of(layout: VideoLayout, options: VideoOptions) -> VideoLayout:
    """Keeps one pod's run of the units. The first share has the placeholder, and is never empty."""
    start, end = (math.ceil(len(layout.units) * share / options.shares) for share in (options.share, options.share + 1))
    placeholder = "" if options.share else layout.placeholder
    return replace(layout, units=layout.units[start:end], grids=layout.grids[start:end], placeholder=placeholder)
