"""Builds a model's own processor for text and images, without the parts that need torchvision."""

import inspect
from collections.abc import Sequence
from typing import Any

import transformers
from PIL import Image
from torch import Tensor
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES, processor_class_from_name

from quartet_server.engine.encoder import Tile
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.generic.pixtral import PixtralProcessor


def load_processor(checkpoint: Checkpoint) -> Any:
    """Raises a `LoadError` with the reason, as a clause, if the model's images cannot be prepared."""
    folder = checkpoint.folder
    try:
        saved, _ = transformers.ProcessorMixin.get_processor_dict(folder)
        saved_images, _ = transformers.ImageProcessingMixin.get_image_processor_dict(folder)
        tokenizer = load_tokenizer(checkpoint)
        processor_class = _processor_class(checkpoint.config, [saved, saved_images, tokenizer.init_kwargs])
        # Pillow's is named, since with torchvision installed transformers picks one that resizes differently.
        images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        parts = {"image_processor": images, "tokenizer": tokenizer}
        accepted = inspect.signature(processor_class.__init__).parameters
        options = {name: value for name, value in saved.items() if name in accepted}
        return processor_class(**options | {name: parts.get(name) for name in processor_class.get_attributes()})
    except ImportError as error:
        raise LoadError("its processor needs torchvision, or another package that the image lacks") from error
    except (OSError, KeyError, ValueError, TypeError, AttributeError) as error:
        raise LoadError("no processor for images can be built from its files") from error


def template_token_of(processor: Any) -> str:
    """Returns what a chat template writes for an image, and the processor replaces with the image's tokens."""
    return str(getattr(processor, "image_placeholder_token", None) or processor.image_token)


def process(processor: Any, text: str, images: Sequence[Image.Image | Sequence[Image.Image]]) -> Tile:
    """Returns the model's inputs for a text that has the template's token for each image."""
    options = {"add_special_tokens": False, "padding": False, "return_tensors": "pt"}
    # Not every processor returns these unasked. Some cannot list their inputs without their parts for video and sound.
    if "mm_token_type_ids" in getattr(processor, "model_input_names", ()):
        options["return_mm_token_type_ids"] = True
    inputs = processor(text=[text], images=images, **options)
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}


def _processor_class(config: Any, files: list[dict[str, Any]]) -> Any:
    """Takes the class that the checkpoint's files name, as `AutoProcessor` does, or else the family's."""
    names = [file.get("processor_class") for file in files]
    names += map(PROCESSOR_MAPPING_NAMES.get, (config.model_type, model_type_to_module_name(config.model_type)))
    base: Any = next(filter(None, map(processor_class_from_name, filter(None, names))), None)
    if base is None:
        raise LoadError("its files do not name a processor that transformers has")
    if base.__name__ == PixtralProcessor.__name__:
        return PixtralProcessor
    if base.replace_image_token is transformers.ProcessorMixin.replace_image_token:
        raise LoadError("its processor does not say what stands for an image in a prompt")
    # transformers would refuse the None that stands for the processors of video and sound.
    return type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
