"""Makes transformers' image processors resize with the native kernel."""

from typing import Any

import numpy as np
from PIL.Image import Resampling
from transformers.image_processing_backends import PilBackend

from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.resizing import Interpolation, resize

_INTERPOLATIONS: dict[int, Interpolation] = {Resampling.BICUBIC: "bicubic", Resampling.LANCZOS: "lanczos"}


class NativeResizeBackend(PilBackend):  # type: ignore[misc]
    """transformers' Pillow backend, which resizes 8-bit [3, height, width] images natively if the kernel is built."""

    def resize(self, image: Any, size: Any, resample: Any = None, **options: Any) -> Any:
        is_rgb = image.dtype == np.uint8 and len(image) == 3
        supported = is_rgb and size.height and size.width and resample in _INTERPOLATIONS and not options
        build = library.best() if supported else None
        if build:
            return resize(library.load(build), image, size.height, size.width, _INTERPOLATIONS[resample])
        return super().resize(image, size, resample=resample, **options)


def with_native_resizing(processor: Any) -> Any:
    """Switches an image processor to native resizing, in place, and returns it."""
    # Our class goes between the processor's own and Pillow's, so the processor still chooses the sizes.
    processor.__class__ = type(type(processor).__name__, (type(processor), NativeResizeBackend), {})
    return processor
