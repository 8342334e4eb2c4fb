"""Tries a question about two images on a model's processor, and on the model with stand-ins for its weights.

Quartet prepares each image alone, and writes its tokens into the prompt's text. The trial shows whether the model's
own processor makes the same prompt, and whether the model gives it positions and masks that the decoder reproduces.
"""

import logging
import math
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from quartet_server.engine.encoder import Tile
from quartet_server.engine.generation.mrope import grid_positions
from quartet_server.kernels.backend import Backend
from quartet_server.models.errors import LoadError
from quartet_server.models.generic.processing import process, template_token_of
from quartet_server.models.generic.towers import given_to_language_model
from quartet_server.wire.messages import MediaRef, TwoWay

log = logging.getLogger(__name__)

_SIZES = ((168, 112), (112, 224))


@torch.inference_mode()
def try_images(model: Any, processor: Any, backend: Backend) -> TwoWay | None:
    """Returns the layers in which an image's tokens see each other, given a model that stops at its language model.

    Raises a `LoadError` with the reason, as a clause, if Quartet would not give the model's own answers.
    """
    try:
        return _try_images(model, processor, backend)
    except LoadError:
        raise
    except Exception as error:
        log.info("The model does not take a question about two images.", exc_info=True)
        raise LoadError("its processor or its model takes them in a way that Quartet lacks") from error


def grid_of(model: Any, tile: Tile) -> tuple[int, int] | None:
    """Returns the height and width of an image's tokens, if the model's positions have such axes."""
    if not (hasattr(model.base_model, "get_rope_index") and "image_grid_thw" in tile):
        return None
    merge_size = getattr(model.config.vision_config, "spatial_merge_size", 1)
    _, height, width = (side // merge_size for side in tile["image_grid_thw"][0].tolist())
    tokens = int((tile["input_ids"] == model.config.image_token_id).sum())
    return height, max(width, tokens // height)  # some models end each line with one more token


def _try_images(model: Any, processor: Any, backend: Backend) -> TwoWay | None:
    tokenizer = processor.tokenizer
    token = template_token_of(processor)
    opening_id = getattr(model.config, "vision_start_token_id", None)  # some models find an image by it
    opening = "" if opening_id is None else tokenizer.decode([opening_id])
    images = [Image.new("RGB", size) for size in _SIZES]
    tiles = [process(processor, token, [image]) for image in images]

    def question(first: str, second: str) -> str:
        return f"Of{opening}{first}and{opening}{second}which is it?"

    together = _process_conversation(processor, question(token, token), images)
    ids = together["input_ids"][0]
    placeholders = [tokenizer.decode(tile["input_ids"][0]) for tile in tiles]
    if tokenizer(question(*placeholders), add_special_tokens=False)["input_ids"] != ids.tolist():
        raise LoadError("its processor makes an image's tokens depend on the rest of the prompt")

    image_token = model.config.image_token_id
    counts = [int((tile["input_ids"] == image_token).sum()) for tile in tiles]
    rows = [part.tolist() for part in (ids == image_token).nonzero()[:, 0].split(counts)]
    without_pixels = {name: tensor for name, tensor in together.items() if not name.startswith("pixel_")}
    given = given_to_language_model(model, without_pixels, backend)
    refs = [MediaRef("", count, grid=grid_of(model, tile)) for count, tile in zip(counts, tiles, strict=True)]
    if not _are_our_positions(given.get("position_ids"), len(ids), refs, rows):
        raise LoadError("it gives their tokens positions that are neither plain nor Qwen's M-RoPE")
    if given.get("inputs_embeds") is None:
        raise LoadError("its language model is given tokens for them, and not embeddings")
    return _two_way_layers(given.get("attention_mask"), rows[0][0], len(ids))


def _process_conversation(processor: Any, text: str, images: list[Image.Image]) -> Tile:
    """transformers gives a processor each conversation's images as one list. A few processors take only a flat one."""
    try:
        return process(processor, text, [images])
    except ValueError:
        return process(processor, text, images)


def _are_our_positions(positions: Tensor | None, length: int, refs: list[MediaRef], rows: list[list[int]]) -> bool:
    if any(ref.grid and math.prod(ref.grid) != ref.rows for ref in refs):
        return False
    ours = grid_positions(length, refs, rows)
    if positions is None:
        return ours is None
    expected = torch.arange(length)[None] if ours is None else torch.from_numpy(ours[:, :length])
    return torch.equal(positions.reshape(-1, length)[-len(expected) :].cpu().long(), expected)


def _two_way_layers(masks: Any, first_row: int, length: int) -> TwoWay | None:
    by_type = masks if isinstance(masks, dict) else {"full_attention": masks}
    if any(_sees(mask, length - 2, length - 1) for mask in by_type.values()):
        raise LoadError("the text of a prompt that has them attends both ways")
    two_way_types = {name for name, mask in by_type.items() if _sees(mask, first_row, first_row + 1)}
    if not two_way_types:
        return None
    return "all" if "full_attention" in two_way_types else "windowed"


def _sees(mask: Tensor | None, position: int, token: int) -> bool:
    """Reads one of transformers' masks, which is of booleans, or is added to the scores."""
    if mask is None or mask.ndim != 4 or token >= mask.shape[3]:
        return False
    entry = mask[0, 0, position, token]
    return bool(entry if mask.dtype == torch.bool else entry == 0)
