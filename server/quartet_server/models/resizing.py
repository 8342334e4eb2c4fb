"""Makes transformers' image processors resize with the native kernel, and make fewer copies. No pixel changes."""

from typing import Any

import numpy as np
from PIL import Image
from PIL.Image import Resampling
from transformers.image_processing_backends import PilBackend
from transformers.image_transforms import get_resize_output_image_size
from transformers.image_utils import ChannelDimension

from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.resizing import Interpolation, resize

_INTERPOLATIONS: dict[int, Interpolation] = {Resampling.BICUBIC: "bicubic", Resampling.LANCZOS: "lanczos"}


class NativeResizeBackend(PilBackend):  # type: ignore[misc]
    """transformers' Pillow backend, which resizes 8-bit [3, height, width] images natively if the kernel is built."""

    def resize(self, image: Any, size: Any, resample: Any = None, **options: Any) -> Any:
        is_rgb = image.dtype == np.uint8 and len(image) == 3
        target = _target_size(image, size)
        if not (is_rgb and target and isinstance(resample, int)) or options:
            return super().resize(image, size, resample=resample, **options)
        height, width = target
        build = library.best() if resample in _INTERPOLATIONS else None
        if build:
            return resize(library.load(build), image, height, width, _INTERPOLATIONS[resample])
        resized = np.empty((len(image), height, width), np.uint8)
        for index, plane in enumerate(image):  # Pillow reads one plane in place, but would copy three to join them
            resized[index] = np.asarray(Image.fromarray(plane).resize((width, height), resample))
        return resized

    def rescale(self, image: Any, scale: float, **_options: Any) -> Any:
        """Multiplies in float64 and rounds to float32 as transformers does, but holds no image of float64."""
        return np.multiply(image, scale, dtype=np.float64, out=np.empty(image.shape, np.float32))


def _target_size(image: Any, size: Any) -> tuple[int, int] | None:
    """Returns the height and width that `size` asks for, if it has one of the two usual forms."""
    if size.shortest_edge and not size.longest_edge:
        height, width = get_resize_output_image_size(
            image, size.shortest_edge, default_to_square=False, input_data_format=ChannelDimension.FIRST
        )
        return height, width
    return (size.height, size.width) if size.height and size.width else None


def with_native_resizing(processor: Any) -> Any:
    """Switches an image processor to native resizing, in place, and returns it."""
    # Our class goes between the processor's own and Pillow's, so the processor still chooses the sizes.
    processor.__class__ = type(type(processor).__name__, (type(processor), NativeResizeBackend), {})
    return processor
