"""Piper's voices: one ONNX pass turns a sentence's phonemes into samples, in the audio stage, on the CPU."""

import hashlib
import importlib.util
import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.family import Family, Part
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import Card, Read, SpeechCard, Voice

# With this shape, a `Part`'s memory estimate covers a pass over the longest sentence that the gateway sends.
_PASS_WIDTH = 32
_PASS_ROWS = 80_000


def find_voice(path: Path) -> Path | None:
    """Returns the ONNX file that the path names, or the only one in a folder that holds no other model."""
    if path.suffix == ".onnx":
        return path
    voices = [] if (path / "config.json").is_file() else sorted(path.glob("*.onnx"))
    if len(voices) > 1:
        raise LoadError(f"There are {len(voices)} voices in {path}. End the uri with one, such as {voices[0].name}.")
    return next(iter(voices), None)


class PiperCheckpoint(Checkpoint):
    """A voice's ONNX file and the JSON settings beside it. It has no tensors that can be read one by one."""

    dtype = torch.float32

    def __init__(self, file: Path) -> None:
        self.file = file
        self.folder = file.parent
        self.config = SimpleNamespace(model_type="piper")
        try:
            self.settings = json.loads(Path(f"{file}.json").read_bytes())
            self.rate = int(self.settings["audio"]["sample_rate"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise LoadError(f"{file.name} is served as a Piper voice, which needs its {file.name}.json.") from error

    def names(self, *prefixes: str) -> list[str]:
        return []

    def size(self, *prefixes: str) -> int:
        return self.file.stat().st_size

    def largest(self, *prefixes: str) -> int:
        """Returns the whole file's size, since ONNX Runtime holds all of it while it makes its own copy."""
        return self.size()

    def fingerprint(self) -> str:
        with self.file.open("rb") as stream:
            return hashlib.file_digest(stream, lambda: hashlib.sha256(repr(self.settings).encode())).hexdigest()


class PiperSynthesizer:
    """Turns text into samples with piper-tts, which is an optional dependency and so is imported late."""

    def __init__(self, checkpoint: PiperCheckpoint, _: Weights) -> None:
        import onnxruntime
        from piper import PiperConfig, PiperVoice, SynthesisConfig

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # pods share cores
        # With either of these, the memory of the longest sentence so far would never be given back.
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        session = onnxruntime.InferenceSession(checkpoint.file, options, providers=["CPUExecutionProvider"])
        self._voice = PiperVoice(session, PiperConfig.from_dict(checkpoint.settings))
        self._synthesis_config_class = SynthesisConfig
        self.weight_bytes = checkpoint.size()

    def read(self, request: Read) -> Tensor:
        """Returns the samples of the request's text, read aloud."""
        config = self._voice.config
        speaker = config.speaker_id_map.get(request.voice)
        synthesis_config = self._synthesis_config_class(speaker, config.length_scale / request.speed)
        # Piper takes what stands in double brackets for phonemes, and eSpeak takes a control character for a command.
        text = "".join(char if char.isprintable() and char not in "[]" else " " for char in request.text)
        chunks = self._voice.synthesize(text, synthesis_config)
        return torch.cat([torch.empty(0), *(torch.from_numpy(chunk.audio_float_array) for chunk in chunks)])


def _build_card(checkpoint: PiperCheckpoint, fingerprint: str, context: int) -> Card:
    """Offers each speaker as a voice. A file with one speaker has one voice, named for its data set or the file."""
    settings = checkpoint.settings
    speaker_ids = settings.get("speaker_id_map") or {settings.get("dataset") or checkpoint.file.stem: 0}
    voices = dict.fromkeys(sorted(speaker_ids, key=speaker_ids.__getitem__), Voice())
    return Card(fingerprint, "speak", context, tokenizer="", speech=SpeechCard(checkpoint.rate, voices))


def family(checkpoint: PiperCheckpoint) -> Family:
    if importlib.util.find_spec("piper") is None:
        raise LoadError(
            "Piper voices need piper-tts, which is under the GPL and so is left out. Install Quartet's `piper` extra, "
            "or build the server's image with --build-arg PIPER=1."
        )
    vocoder = Part(
        prefixes=(),
        tensor_parallel_sizes=[1],
        load=partial(PiperSynthesizer, checkpoint),
        width=_PASS_WIDTH,
        working_rows=_PASS_ROWS,
    )
    return Family(encoders={}, decoder=None, card=partial(_build_card, checkpoint), vocoder=vocoder)
