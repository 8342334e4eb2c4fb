"""Builds a model's own processor for text and images, without the parts that need torchvision."""

import inspect
from typing import Any

import transformers

from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.generic.pixtral import PixtralProcessor


def load_processor(checkpoint: Checkpoint) -> Any:
    """Raises a `LoadError` with the reason, as a clause, if the model's images cannot be prepared."""
    folder = checkpoint.folder
    try:
        processor_class = _processor_class(checkpoint.config)
        # Pillow's is named, since with torchvision installed transformers picks one that resizes differently.
        images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        saved, _ = transformers.ProcessorMixin.get_processor_dict(folder)
        parts = {"image_processor": images, "tokenizer": load_tokenizer(checkpoint)}
        accepted = inspect.signature(processor_class.__init__).parameters
        options = {name: value for name, value in saved.items() if name in accepted}
        return processor_class(**options | {name: parts.get(name) for name in processor_class.get_attributes()})
    except ImportError as error:
        raise LoadError("its processor needs torchvision, or another package that the image lacks") from error
    except (OSError, KeyError, ValueError, TypeError, AttributeError) as error:
        raise LoadError("no processor for images can be built from its files") from error


def _processor_class(config: Any) -> Any:
    base: Any = transformers.PROCESSOR_MAPPING[type(config)]
    if base.__name__ == PixtralProcessor.__name__:
        return PixtralProcessor
    if base.replace_image_token is transformers.ProcessorMixin.replace_image_token:
        raise LoadError("its processor does not say what stands for an image in a prompt")
    # transformers would refuse the None that stands for the processors of video and sound.
    return type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
