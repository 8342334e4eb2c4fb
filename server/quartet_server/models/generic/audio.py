"""The general path for sound: the model's own processor and forward pass, stopped at its language model's door.

The decoder runs the model on a prompt's tokens alone, and then puts the recording's embeddings in their places. So a
recording must change nothing else of what the language model is given, which is checked as the tower loads.
"""

import inspect
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from quartet_server.engine.encoder import Encoder, EncoderInputs, Tile
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.media.audio_plan import AudioNeeds, plan_audio
from quartet_server.media.preparation import KeepGoing, Preparation
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.family import Part
from quartet_server.models.generic.audio_processing import TOKEN_INPUTS, AudioProcessor
from quartet_server.models.generic.skeleton import build_skeleton, language_model_of, remove_modules, text_modules_of
from quartet_server.models.generic.stored import StoredTensors
from quartet_server.models.generic.towers import given_to_language_model, image_modules, load_towers
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import Encode

_PROCESSOR_BYTES_PER_SAMPLE = 48  # copies of the samples, and their complex transform and its powers

# A tower has at most 50 rows a second. The convolutions before them hold as much as several times that many.
_TILE_ROWS = 6000
_WHOLE_RECORDING_ROWS = 15_000
_USUAL_WIDTH = 1024


def has_audio_tower(config: Any) -> bool:
    """A config that has a place for an audio tower may leave it empty, and still name a token for sound."""
    if hasattr(config, "audio_config"):
        return config.audio_config is not None
    return getattr(config, "audio_token_id", None) is not None


def audio_part(checkpoint: Checkpoint) -> tuple[Part[Encoder], int]:
    """Describes a model's audio encoder, and returns it with the token that its chat template writes for a recording.

    Raises a `LoadError` with the reason, as a clause, if the model cannot take sound.
    """
    config = checkpoint.config
    model = build_skeleton(config, paged=False)
    if language_model_of(model) is None and config.get_text_config() is not config:
        raise LoadError("one of its towers needs timm, or another package that the image lacks")
    has_tower = language_model_of(model) is not None and not hasattr(model.base_model, "get_audio_tokens")
    if not has_tower or getattr(config, "audio_token_id", None) is None:
        raise LoadError("its language model takes sound in a way that Quartet lacks")
    processor = AudioProcessor(checkpoint)
    if "sample" in inspect.signature(model.base_model.forward).parameters:
        raise LoadError("its tower adds random noise to a recording")
    tensors = StoredTensors(checkpoint, model)
    remove_modules(model, [*text_modules_of(model)[::-1], *image_modules(model)])
    try:
        prefixes = tensors.prefixes_of(model.state_dict()) if checkpoint.knows_names else ("",)
    except LoadError as error:
        raise LoadError("the checkpoint lacks some of its audio tower's tensors") from error
    width = getattr(getattr(config, "audio_config", None), "hidden_size", None) or _USUAL_WIDTH
    rows = _WHOLE_RECORDING_ROWS if processor.longest_seconds else _TILE_ROWS
    return Part(prefixes, [1], GenericAudioEncoder, width, working_rows=rows), processor.token


class GenericAudioEncoder:
    """A model with only its audio tower. A tile is the model's arguments for a recording, or for a part of one."""

    def __init__(self, weights: Weights) -> None:
        self._backend = weights.backend
        self._processor = AudioProcessor(weights.checkpoint)
        self._model = load_towers(weights, for_sound=True)
        self.weight_bytes = tensor_bytes(self._model)
        vision_config = getattr(weights.checkpoint.config, "vision_config", None)
        self._deepstack = len(getattr(vision_config, "deepstack_visual_indexes", ()))
        self._check_sample()

    def plan(self, request: Encode, most_bytes: int, keep_going: KeepGoing) -> Preparation[EncoderInputs]:
        processor = self._processor
        if processor.longest_seconds:
            request = replace(request, seconds_limit=min(request.seconds_limit, processor.longest_seconds))
        needs = AudioNeeds(processor.rate, _PROCESSOR_BYTES_PER_SAMPLE * processor.rate)
        return plan_audio(request, needs, most_bytes, keep_going, processor.process)

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        return [self._encode(tile) for tile in tiles]

    def _encode(self, tile: Tile) -> Tensor:
        """Returns rows as wide as an image's. Where those have deepstack features to be added, these have zeros."""
        rows = self._rows_of(tile, given_to_language_model(self._model, tile, self._backend)["inputs_embeds"])
        return functional.pad(rows.to(self._backend.dtype), (0, self._deepstack * rows.shape[1]))

    def _rows_of(self, tile: Tile, hidden: Tensor) -> Tensor:
        return hidden[(tile["input_ids"] == self._processor.token).to(hidden.device)]

    @torch.inference_mode()
    def _check_sample(self) -> None:
        tile = self._processor.inputs(self._processor.silence(1))
        tokens = {name: tile[name] for name in TOKEN_INPUTS if name in tile}
        # The table of tokens is a stand-in here, so a recording's rows must take nothing from it.
        with self._model.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows * torch.nan):
            heard = given_to_language_model(self._model, tile, self._backend)
            unheard = given_to_language_model(self._model, tokens, self._backend)
        unheard.pop("inputs_embeds", None)
        hidden = heard.pop("inputs_embeds", None)
        has_own_rows = hidden is not None and self._rows_of(tile, hidden).isfinite().all()
        if not (has_own_rows and _is_plain(heard) and _equal(heard, unheard)):
            name = type(self._model).__name__
            raise LoadError(f"{name} is not supported: its language model takes sound in a way that Quartet lacks.")


def _is_plain(given: dict[str, Any]) -> bool:
    """Tells whether a language model's positions just count the tokens, and its masks show no token a later one."""
    positions = given.get("position_ids")
    if positions is not None and not (positions.cpu() == torch.arange(positions.shape[-1])).all():
        return False
    masks = [mask for mask in tree_leaves(given.get("attention_mask")) if isinstance(mask, Tensor) and mask.ndim == 4]
    return not any((mask if mask.dtype == torch.bool else mask == 0).triu(1).any() for mask in masks)


def _equal(first: dict[str, Any], second: dict[str, Any]) -> bool:
    ours, theirs = ([leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)] for given in (first, second))
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
