"""Turns a recording into a tower's tiles with the model's own processor, such that no pass is too long.

A long recording goes one of three ways:

- If the tower attends within blocks of frames, as Qwen3's does, the features of the whole recording are cut between
  blocks. That changes nothing in the result.
- If the processor would cut the recording off, as Gemma's does, each further window is a recording of its own.
- Otherwise it is one pass, as in transformers, and its length has a limit.
"""

import inspect
import math
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from quartet_server.engine.encoder import EmbeddingTiles, EncoderInputs, Tile
from quartet_server.media.audio import Samples, Sound, invalid_audio, windows
from quartet_server.media.preparation import KeepGoing
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")

_SHORTEST_SECONDS = 0.1
_WINDOW_SECONDS = 30
_ONE_PASS_SECONDS = 2 * _WINDOW_SECONDS
_BATCHED_PASS_SECONDS = 300  # for a processor that makes a batch of windows, whose memory grows only linearly
_SLICE_FRAMES = 1600  # 16 seconds. The last slice takes the remainder too.


class AudioProcessor:
    """Raises a `LoadError` with the reason, as a clause, if the model's recordings cannot be prepared."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.token: int = checkpoint.config.audio_token_id
        self._slice_frames = _slice_frames(getattr(checkpoint.config, "audio_config", None))
        self._makes_windows = False
        self.longest_seconds: int | None = None
        """The limit on a recording that is encoded in one pass, or None if it is cut into several."""
        try:
            self._processor, self._extractor = _load_processor(checkpoint)
            self.rate: int = self._extractor.sampling_rate
            self._check_prompt()
            if not self._slice_frames:
                self._find_way_for_long_recordings()
        except LoadError:
            raise
        except ImportError as error:
            raise LoadError("its processor needs torchaudio, or another package that the image lacks") from error
        except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise LoadError("no processor for sound can be built from its files") from error

    def silence(self, seconds: float) -> Samples:
        return np.zeros(round(seconds * self.rate), np.float32)

    def inputs(self, samples: Samples, text: str | None = None) -> Tile:
        """Returns the model's arguments for a prompt with one recording, by default for nothing but that."""
        processor = self._processor
        options = {"add_special_tokens": False, "sampling_rate": self.rate, "return_tensors": "pt"}
        inputs = processor(text=[text or processor.audio_token], audio=[samples], **options)
        return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}

    def rows(self, inputs: Tile) -> int:
        return int((inputs["input_ids"] == self.token).sum())

    def process(self, sound: Sound, keep_going: KeepGoing) -> EncoderInputs:
        samples = sound.samples
        seconds = len(samples) / self.rate
        if seconds < _SHORTEST_SECONDS:
            raise invalid_audio("The audio is too short to be heard.")
        tiles = []
        placeholder = ""
        for window in windows(samples, self.rate, _WINDOW_SECONDS) if self._makes_windows else [samples]:
            keep_going()
            inputs = self.inputs(window)
            placeholder += self._placeholder(inputs)
            tiles += self._slices(inputs) if self._slice_frames else [inputs]
        # A tile is encoded alone, so each takes a slot for every window's worth of sound that it has.
        slots = math.ceil(seconds / _WINDOW_SECONDS) if self.longest_seconds else 1
        units = [EmbeddingTiles([tile], self.rows(tile), batch_slots=slots) for tile in tiles]
        if not all(unit.rows for unit in units):
            raise invalid_audio("The audio is too short to be heard.")
        return EncoderInputs(units, self.token, placeholder, seconds)

    def _placeholder(self, inputs: Tile) -> str:
        text: str = self._processor.tokenizer.decode(inputs["input_ids"][0], clean_up_tokenization_spaces=False)
        return text

    def _slices(self, inputs: Tile) -> list[Tile]:
        """Cuts features, whose last axis is time, into tiles of whole blocks."""
        size = self._slice_frames
        features = {name: value for name, value in inputs.items() if name not in TOKEN_INPUTS}
        count = features["input_features"].shape[-1] // size
        if count < 2:
            return [inputs]
        rows = self.rows(self.inputs(np.zeros(size * self._extractor.hop_length, np.float32)))
        tiles = []
        for index in range(count):
            is_last = index == count - 1
            frames = slice(index * size, None if is_last else (index + 1) * size)
            ids = torch.full((1, self.rows(inputs) - index * rows if is_last else rows), self.token)
            tokens = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            tiles.append(tokens | {name: value[..., frames] for name, value in features.items()})
        return tiles

    def _find_way_for_long_recordings(self) -> None:
        if not self._takes_whole(_ONE_PASS_SECONDS):
            if not self._takes_whole(_WINDOW_SECONDS):
                raise LoadError(f"its processor cuts a recording off before {_WINDOW_SECONDS} seconds")
            self._makes_windows = True
            return
        self.longest_seconds = _ONE_PASS_SECONDS
        if any(len(value) > 1 for value in self.inputs(self.silence(_ONE_PASS_SECONDS)).values()):
            cut_off = getattr(self._processor, "max_audio_len", _BATCHED_PASS_SECONDS)
            self.longest_seconds = min(_BATCHED_PASS_SECONDS, int(cut_off // _WINDOW_SECONDS) * _WINDOW_SECONDS)

    def _takes_whole(self, seconds: int) -> bool:
        """Tells whether the last second of a recording of this length still gets rows."""
        return self.rows(self.inputs(self.silence(seconds))) > self.rows(self.inputs(self.silence(seconds - 1)))

    def _check_prompt(self) -> None:
        """The gateway replaces the recording's token in the template's text. The processor must do no more."""
        processor = self._processor
        tokenizer = processor.tokenizer
        if tokenizer.convert_tokens_to_ids(processor.audio_token) != self.token:
            raise LoadError("its tokenizer and its config.json differ on the token that stands for a recording")
        text = _templated_recording(processor)
        if text.count(processor.audio_token) != 1:  # the gateway refuses a recording that its template does not show
            return
        sample = self.silence(1)
        ours = text.replace(processor.audio_token, self._placeholder(self.inputs(sample)))
        if tokenizer.encode(ours, add_special_tokens=False) != self.inputs(sample, text)["input_ids"][0].tolist():
            raise LoadError("its processor writes more into a prompt than a recording's own tokens")


def _templated_recording(processor: Any) -> str:
    """Returns the prompt for a message with one recording, or nothing if the checkpoint's template makes none."""
    try:
        messages = [{"role": "user", "content": [{"type": "audio"}]}]
        template = processor.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        return str(processor.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False))
    except Exception:  # a template is a program, and may fail in any way
        return ""


def _slice_frames(audio_config: Any) -> int:
    """Returns the frames in a tile of a tower that attends within blocks, and 0 for any other tower."""
    if getattr(audio_config, "n_window_infer", None) is None:
        return 0
    chunk = 2 * audio_config.n_window
    block: int = audio_config.n_window_infer // chunk * chunk
    return block * math.ceil(_SLICE_FRAMES / block)


def _load_processor(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """Returns the model's processor, without its parts for images and video, and its feature extractor."""
    config = checkpoint.config
    package = type(config).__module__.split(".")[-2]  # a thinker has the processor of the model that it is a part of
    base = getattr(transformers, PROCESSOR_MAPPING_NAMES.get(config.model_type) or PROCESSOR_MAPPING_NAMES[package])
    extractor = transformers.AutoFeatureExtractor.from_pretrained(checkpoint.folder, trust_remote_code=False)
    if getattr(extractor, "dither", 0):
        extractor.dither = 0.0  # an embedding is cached by its recording, so it must not be random
    saved, _ = transformers.ProcessorMixin.get_processor_dict(checkpoint.folder)
    accepted = inspect.signature(base.__init__).parameters
    options = {name: value for name, value in saved.items() if name in accepted}
    parts = {"feature_extractor": extractor, "audio_processor": extractor, "tokenizer": load_tokenizer(checkpoint)}
    # transformers would refuse the None that stands for the other parts.
    partial_class = type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
    return partial_class(**options | {name: parts.get(name) for name in base.get_attributes()}), extractor
