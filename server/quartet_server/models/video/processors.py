"""transformers' video processors, run without torchvision. All that they need of it is to resize and to normalise."""

import builtins
import importlib.util
import re
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers
from PIL.Image import Resampling
from torch import Tensor
from torch.nn import functional
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES
from transformers.video_processing_utils import BaseVideoProcessor

from quartet_server.models.checkpoint import Checkpoint

_CLASS_NAME = re.compile(r"class (\w+VideoProcessor)\(")
_MODES = {Resampling.BILINEAR: "bilinear", Resampling.BICUBIC: "bicubic", Resampling.LANCZOS: "lanczos"}


class Resize(NamedTuple):
    """One change of a frame's size, with the call that torchvision makes for it."""

    width: int
    height: int
    resample: int

    def __call__(self, frames: Tensor) -> Tensor:
        size = (self.height, self.width)
        if frames.shape[-2:] == size:
            return frames
        if frames.is_meta:
            return frames.new_empty((*frames.shape[:-2], *size))
        mode = _MODES[Resampling(self.resample)]
        resized: Tensor = functional.interpolate(frames.flatten(0, -4), size, mode=mode, antialias=True)
        return torch.unflatten(resized, 0, frames.shape[:-3])


resizes: ContextVar[list[Resize]] = ContextVar("resizes")
"""Where a processor's resizes are noted, in order."""


def _resize(frames: Tensor, size: Sequence[int], interpolation: int | None = None, **_: Any) -> Tensor:
    resize = Resize(int(size[1]), int(size[0]), Resampling.BILINEAR if interpolation is None else interpolation)
    if resize.resample not in _MODES:
        raise ValueError(f"frames cannot be resized with the filter {resize.resample}")
    resizes.get([]).append(resize)
    return resize(frames)


class _TorchOperations(BaseVideoProcessor):  # type: ignore[misc]
    """Goes beneath a model's video processor, in place of the methods that would call torchvision."""

    def resize(self, image: Tensor, size: Any, resample: Any = None, antialias: bool = True, **_: Any) -> Tensor:
        if not (size.height and size.width):
            raise ValueError("frames can be resized only to a height and a width")
        return _resize(image, (size.height, size.width), resample)

    def convert_to_rgb(self, video: Tensor) -> Tensor:
        return video

    def normalize(self, image: Tensor, mean: Any, std: Any, inplace: bool = False, **_: Any) -> Tensor:
        mean, std = (torch.as_tensor(values, device=image.device).view(-1, 1, 1) for values in (mean, std))
        normalized: Tensor = (image - mean) / std
        return normalized


def has_video_processor(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.model_type in VIDEO_PROCESSOR_MAPPING_NAMES


def load_video_processor(checkpoint: Checkpoint) -> Any:
    """Finds the class by the checkpoint's files, since without torchvision transformers forgets each model's."""
    saved, _ = BaseVideoProcessor.get_video_processor_dict(checkpoint.folder)
    of_images = saved.get("image_processor_type", "").partition("ImageProcessor")[0]
    classes = _processor_files()
    own = [name for name, file in classes.items() if file.parent.name == checkpoint.config.model_type]
    for name in (saved.get("video_processor_type"), f"{of_images}VideoProcessor", *own):
        if name in classes:
            return _processor_class(name).from_pretrained(checkpoint.folder)
    raise ValueError("its files do not name its processor for video")


@cache
def _processor_files() -> dict[str, Path]:
    """Returns the file of each of transformers' video processors, most of which cannot be imported."""
    files = Path(transformers.__file__).parent.glob("models/*/video_processing_*.py")
    return {name: file for file in files for name in _CLASS_NAME.findall(file.read_text("utf-8"))}


@cache
def _processor_class(name: str) -> Any:
    return type(name, (getattr(_import_privately(_processor_files()[name]), name), _TorchOperations), {})


def _import_privately(file: Path) -> ModuleType:
    """Runs a copy of a module of transformers in which torchvision's functions are ours. No other module sees that."""
    spec = importlib.util.spec_from_file_location(f"transformers.models.{file.parent.name}.{file.stem}_on_torch", file)
    assert spec and spec.loader
    ours = SimpleNamespace(resize=_resize, InterpolationMode=Resampling)
    ours.transforms = ours.v2 = ours.functional = ours

    def import_module(imported: str, *arguments: Any) -> Any:
        return ours if imported.startswith("torchvision") else builtins.__import__(imported, *arguments)

    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    vars(module).update(tvF=ours, __builtins__={**vars(builtins), "__import__": import_module})
    spec.loader.exec_module(module)
    return module
