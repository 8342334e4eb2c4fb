"""What the models that take images share."""

from collections.abc import Callable

from quartet_server.engine.encoder import EncoderInputs
from quartet_server.kernels.cpu.resizing import Planes
from quartet_server.media.image_files import read_header
from quartet_server.media.image_plan import ImageNeeds, plan_image
from quartet_server.media.images import decode_image, to_planes
from quartet_server.media.preparation import KeepGoing, Preparation
from quartet_server.wire.messages import Encode

FLOAT_PIXEL_BYTES = 12  # three channels of float32
_LOW_DETAIL_PIXELS = 512 * 512


def most_pixels(request: Encode) -> int | None:
    """Returns what a larger image is first shrunk to, for a model that has no way of its own to give low detail."""
    if request.detail == "low":
        return min(request.max_pixels or _LOW_DETAIL_PIXELS, _LOW_DETAIL_PIXELS)
    return request.max_pixels or None


def plan_image_inputs(
    request: Encode,
    needs: ImageNeeds,
    most_bytes: int,
    keep_going: KeepGoing,
    process: Callable[[Planes], EncoderInputs],
) -> Preparation[EncoderInputs]:
    """Plans to decode the request's image, and to `process` its pixels."""
    limit = request.pixel_limit
    plan = plan_image(read_header(request.data, limit, keep_going), needs, most_bytes)

    def run(keep_going: KeepGoing) -> EncoderInputs:
        planes = to_planes(decode_image(request.data, needs.max_pixels, limit, plan.reduction, keep_going))
        keep_going()
        return process(planes)

    return Preparation(plan.cost, run)
