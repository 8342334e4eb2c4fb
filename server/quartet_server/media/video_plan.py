"""Plans a video's way from its file to sampled frames: how much is decoded, and in how much memory."""

import math
from collections.abc import Sequence

from quartet_server.contract.eviction import size_text
from quartet_server.media.image_plan import Size
from quartet_server.media.preparation import SMALL_FILE_BYTES, Cost
from quartet_server.media.video import VideoIndex, invalid_video

_HELD_FRAMES = 18  # by a decoder: H.264 and HEVC may refer to 16
_OVERHEAD_BYTES = 16 << 20
_SMALL_PIXELS = 64 << 20  # to decode, which takes a fraction of a second
_LEAST_PIXEL_BYTES = 1.5
_RGB_BYTES = 3
_RESIZING_BYTES = 16  # for each pixel of the largest size that a frame has on its way


def check_work(index: VideoIndex, sampled: Sequence[int], megapixel_limit: int) -> None:
    """Refuses a video if reaching all its sampled frames takes too much decoding."""
    frames = int(index.packets_to_decode(sampled).sum())
    megapixels = math.ceil(frames * index.width * index.height / 1e6)
    if megapixels > megapixel_limit:
        raise invalid_video(
            f"Sampling the video means decoding {frames} frames of {index.width} x {index.height} pixels, which is "
            f"{megapixels} megapixels, and the limit is {megapixel_limit}. Shorten it, or scale it down."
        )


def decoding_cost(index: VideoIndex, frames: Sequence[int], sizes: Sequence[Size], most_bytes: int) -> Cost:
    """Returns the cost of decoding these frames and taking each through `sizes`. Too much memory is refused."""
    largest = max(index.width * index.height, *map(math.prod, sizes))
    decoding = _OVERHEAD_BYTES + int(_HELD_FRAMES * index.pixel_bytes * index.coded_pixels) + _RESIZING_BYTES * largest
    kept = len(frames) * _RGB_BYTES * math.prod(sizes[-1])
    if decoding + kept > most_bytes:
        remedy = "Scale it down" if decoding > kept else "Ask for fewer frames"
        raise invalid_video(
            f"Decoding this video of {index.width} x {index.height} pixels takes {size_text(decoding + kept)}, and the "
            f"limit in this pod is {size_text(most_bytes)}. {remedy}, or give the pod more memory."
        )
    pixels = int(index.packets_to_decode(frames).sum()) * index.width * index.height
    return Cost(decoding + kept, small=pixels <= _SMALL_PIXELS)


def reading_cost(data: bytes, most_bytes: int) -> Cost:
    """Returns the cost of indexing a video and decoding one frame, which has at most `most_frame_pixels`."""
    return Cost(most_bytes // 2, small=len(data) <= SMALL_FILE_BYTES)


def most_frame_pixels(most_bytes: int) -> int:
    """Returns the size past which no video can be decoded in this much memory."""
    return int(most_bytes / (_HELD_FRAMES * _LEAST_PIXEL_BYTES + _RESIZING_BYTES))
