"""Piper's voices: one ONNX pass from a sentence's phonemes to its samples, in audio, on the CPU."""

import hashlib
import importlib.util
import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.family import Family, Part
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import Card, Read, SpeechCard, Voice

# With these, `Part` foretells a pass over the longest piece that the gateway sends.
_WIDTH, _ROWS = 32, 80_000


def find_voice(path: Path) -> Path | None:
    """The file itself, or the one in a folder that holds no other model."""
    if path.suffix == ".onnx":
        return path
    voices = [] if (path / "config.json").is_file() else sorted(path.glob("*.onnx"))
    if len(voices) > 1:
        raise LoadError(f"There are {len(voices)} voices in {path}. End the uri with one, such as {voices[0].name}.")
    return next(iter(voices), None)


class VoiceFile(Checkpoint):
    """It has no tensors that can be read one by one."""

    dtype = torch.float32

    def __init__(self, file: Path) -> None:
        self.file, self.folder, self.config = file, file.parent, SimpleNamespace(model_type="piper")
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
        """ONNX Runtime holds the whole file while it makes its own copy."""
        return self.size()

    def fingerprint(self) -> str:
        with self.file.open("rb") as stream:
            return hashlib.file_digest(stream, lambda: hashlib.sha256(repr(self.settings).encode())).hexdigest()


class _Reader:
    def __init__(self, file: VoiceFile, _: Weights) -> None:
        import onnxruntime
        from piper import PiperConfig, PiperVoice, SynthesisConfig

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # pods share cores
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # or the longest sentence's memory would stay
        session = onnxruntime.InferenceSession(file.file, options, providers=["CPUExecutionProvider"])
        self._voice, self._options = PiperVoice(session, PiperConfig.from_dict(file.settings)), SynthesisConfig
        self.weight_bytes = file.size()

    def read(self, request: Read) -> Tensor:
        config = self._voice.config
        options = self._options(config.speaker_id_map.get(request.voice), config.length_scale / request.speed)
        # Piper takes what stands in double brackets for phonemes, and eSpeak takes a control character for a command.
        text = "".join(it if it.isprintable() and it not in "[]" else " " for it in request.text)
        sentences = [torch.from_numpy(it.audio_float_array) for it in self._voice.synthesize(text, options)]
        return torch.cat([torch.empty(0), *sentences])


def _card(file: VoiceFile, fingerprint: str, context: int) -> Card:
    speakers = file.settings.get("speaker_id_map") or {file.settings.get("dataset") or file.file.stem: 0}
    voices = dict.fromkeys(sorted(speakers, key=speakers.__getitem__), Voice())
    return Card(fingerprint, "speak", context, "", speech=SpeechCard(file.rate, voices))


def family(file: VoiceFile) -> Family:
    if importlib.util.find_spec("piper") is None:
        raise LoadError(
            "Piper voices need piper-tts, which is under the GPL and so is left out. Install Quartet's `piper` extra, "
            "or build the server's image with --build-arg PIPER=1."
        )
    return Family({}, None, partial(_card, file), vocoder=Part((), [1], partial(_Reader, file), _WIDTH, _ROWS))
