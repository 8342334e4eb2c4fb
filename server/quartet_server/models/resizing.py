"""transformers' image processors, with their resizing done by the native kernel."""

from typing import Any

import numpy as np
from PIL.Image import Resampling
from transformers.image_processing_backends import PilBackend

from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.resizing import Kernel, resize

_KERNELS: dict[int, Kernel] = {Resampling.BICUBIC: "bicubic", Resampling.LANCZOS: "lanczos"}


class _Resizing(PilBackend):  # type: ignore[misc]
    def resize(self, image: Any, size: Any, resample: Any = None, **options: Any) -> Any:
        plain = image.dtype == np.uint8 and len(image) == 3
        if plain and size.height and size.width and resample in _KERNELS and not options and (build := library.best()):
            return resize(library.load(build), image, size.height, size.width, _KERNELS[resample])
        return super().resize(image, size, resample=resample, **options)


def with_native_resizing(processor: Any) -> Any:
    """Our class goes between the processor's own and Pillow's, so the processor still chooses the sizes."""
    processor.__class__ = type(type(processor).__name__, (type(processor), _Resizing), {})
    return processor
