"""Plans against the kernel's count of the memory that decoding takes, for each format and each family's processor."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from quartet_server.contract.roles import Role
from quartet_server.media.image_plan import ImageNeeds
from quartet_server.media.preparation import never_stop
from quartet_server.models.families.image_towers import plan_image_inputs
from quartet_server.runtime import heap
from quartet_server.wire.messages import Encode
from tests.support.engine import torch_backend
from tests.support.families import load_encoder
from tests.support.sounds import without_speech
from tests.support.vision import save_vision_model
from tests.support.zoo import OTHERS, ZOO
from tests.unit.media.test_audio import encoded, pcm16, refusal, tone, wav
from tests.unit.media.test_image_appearance import ADOBE_RGB
from tests.unit.media.test_images import EXIF_ORIENTATION, saved

pytestmark = pytest.mark.long

SIZE = (3000, 2000)
ROOMY = 4 << 30
TURNED = Image.Exif()
TURNED[EXIF_ORIENTATION] = 6


def resident_bytes(field):
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) << 10


def assert_keeps_to_its_plan(plan):
    """`plan` makes the preparation. The first run takes what is taken once, such as the decoder's code."""
    with heap.reusing():  # leaving this sets a rank's thresholds
        plan().run(never_stop)
    heap.trim()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident_bytes("VmRSS")
    preparation = plan()
    preparation.run(never_stop)
    peak_bytes = resident_bytes("VmHWM") - before
    assert peak_bytes <= preparation.cost.peak_bytes
    return preparation.cost.peak_bytes


def picture(mode="RGB", size=SIZE):
    channels = {"RGBA": 4, "I;16": 1, "F": 1}.get(mode, 3)
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, channels), np.uint8).squeeze()
    return Image.fromarray(pixels).convert(mode).resize(size, Image.Resampling.NEAREST)


FILES = {
    "jpeg": lambda: saved(picture(), "JPEG", exif=TURNED),
    "progressive jpeg": lambda: saved(picture(), "JPEG", progressive=True, subsampling=0),
    "jpeg with a profile": lambda: saved(picture(), "JPEG", icc_profile=ADOBE_RGB),
    "jpeg without its end": lambda: saved(picture(), "JPEG", progressive=True)[:-2],
    "cmyk jpeg": lambda: saved(picture("CMYK"), "JPEG", progressive=True),
    "png with alpha": lambda: saved(picture("RGBA"), "PNG", compress_level=1),
    "16-bit png": lambda: saved(picture("I;16"), "PNG", compress_level=1),
    "palette png": lambda: saved(picture("P"), "PNG", transparency=0, compress_level=1),
    "gif": lambda: saved(picture("P"), "GIF", disposal=2),
    "webp": lambda: saved(picture("RGBA"), "WEBP", method=0),
    "lossless webp": lambda: saved(picture("RGBA"), "WEBP", lossless=True, method=0, quality=0),
    "avif": lambda: saved(picture("RGBA"), "AVIF", speed=10, subsampling="4:4:4", exif=TURNED),
    "heic": lambda: saved(picture(), "HEIF", exif=TURNED),
    "bmp": lambda: saved(picture(), "BMP"),
    "tiff in one strip": lambda: saved(picture("RGBA"), "TIFF", compression="tiff_lzw", strip_size=1 << 30),
    "turned tiff": lambda: saved(picture("F"), "TIFF", compression="packbits", exif=TURNED),
}


@pytest.mark.parametrize("name", FILES)
def test_decoding_an_image_keeps_to_its_plan(name):
    request = Encode("m", "f", "image", FILES[name]())

    def plan(most_bytes, max_pixels=None):
        needs = ImageNeeds(lambda size: 0, max_pixels)
        return lambda: plan_image_inputs(request, needs, most_bytes, never_stop, lambda planes: None)

    full_bytes = assert_keeps_to_its_plan(plan(ROOMY))
    if name in ("jpeg", "progressive jpeg", "png with alpha", "palette png"):
        assert_keeps_to_its_plan(plan(full_bytes - 1))
        assert_keeps_to_its_plan(plan(ROOMY, max_pixels=4_000_000))


# The processors of real checkpoints, whose sizes do not have to suit the tiny towers that never run here.
PROCESSORS = {
    "smolvlm": (
        "idefics3",
        Idefics3ImageProcessorPil(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512}),
    ),
    "qwen": ("qwen2.5-vl", Qwen2VLImageProcessorPil(size={"shortest_edge": 3136, "longest_edge": 3_000_000})),
    "llava": ("llava", transformers.CLIPImageProcessorPil(size={"shortest_edge": 336}, crop_size=24)),
    "padding llava": (
        "llava",
        transformers.LlavaImageProcessorPil(size={"shortest_edge": 24}, crop_size=24, do_pad=True),
    ),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_an_image_processor_keeps_to_its_plan(name, tmp_path):
    family, processor = PROCESSORS[name]
    ZOO[family](tmp_path)
    (tmp_path / "processor_config.json").unlink(missing_ok=True)
    processor.save_pretrained(tmp_path)
    encoder = load_encoder(tmp_path, Role.VISUAL, torch_backend())
    shapes = [((2000, 2000), "high"), ((2000, 2000), "low"), ((30, 5000), "high")]
    for size, detail in shapes + [((100_000, 3), "high")] * (family == "idefics3"):
        request = Encode("m", "f", "image", saved(picture(size=size), "PNG", compress_level=1), detail)
        assert_keeps_to_its_plan(lambda request=request: encoder.plan(request, ROOMY, never_stop))


# Real checkpoints' settings, for each way in which a processor on the generic path sizes an image.
GENERIC_PROCESSORS = {
    "gemma3": {"size": {"height": 896, "width": 896}},
    "gemma4": {"max_soft_tokens": 1120},
    "internvl": {"size": {"height": 448, "width": 448}},
    "llava_next": {
        "size": {"shortest_edge": 336},
        "crop_size": {"height": 336, "width": 336},
        "image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]],
    },
    "granite_docling": {"size": {"height": 512, "width": 512}},
    "mistral3": {"size": {"longest_edge": 1540}},
    "qwen2_vl": {"size": {"shortest_edge": 3136, "longest_edge": 12_845_056}},
    "video_llava": {"size": {"shortest_edge": 224}, "crop_size": {"height": 224, "width": 224}},
    "ovis2_5": {"size": {"shortest_edge": 448 * 448, "longest_edge": 1344 * 1792}},
}


@pytest.mark.parametrize("name", GENERIC_PROCESSORS)
def test_a_processor_on_the_generic_path_keeps_to_its_plan(name, tmp_path):
    # InternVL tries some frames as it loads, so its processor must count the tokens of a square of the real size.
    save_vision_model(tmp_path, name, **({"processor": {"image_seq_length": 256}} if name == "internvl" else {}))
    file = tmp_path / "preprocessor_config.json"
    settings = {key: value for key, value in json.loads(file.read_text()).items() if not key.endswith("_pixels")}
    file.write_text(json.dumps(settings | GENERIC_PROCESSORS[name]))
    encoder = load_encoder(tmp_path, Role.VISUAL, torch_backend())
    for size in ((2000, 2000), (1800, 1350), (30, 5000), (500, 160), (20, 20)):
        request = Encode("m", "f", "image", saved(picture(size=size), "PNG", compress_level=1), "high")
        assert_keeps_to_its_plan(lambda request=request: encoder.plan(request, ROOMY, never_stop))


@pytest.mark.parametrize("name", ["whisper", "qwen2-audio", "voxtral"])
def test_a_recording_keeps_to_its_plan(name, tmp_path):
    (ZOO | OTHERS)[name](tmp_path)
    encoder = load_encoder(tmp_path, Role.AUDIO, torch_backend())
    for seconds in (3, 240):
        request = Encode("m", "f", "audio", wav(pcm16(tone(seconds))))
        assert_keeps_to_its_plan(lambda request=request: encoder.plan(request, ROOMY, never_stop))


def test_looking_twice_for_speech_keeps_to_the_plan(tmp_path):
    OTHERS["whisper"](tmp_path)
    encoder = load_encoder(tmp_path, Role.AUDIO, torch_backend())
    low_notes = np.tile(without_speech("piano", 10, seed=14), 3)  # which the detector takes for speech at first
    request = Encode("m", "f", "audio", wav(pcm16(low_notes)), vad_filter=True)
    assert_keeps_to_its_plan(lambda: encoder.plan(request, ROOMY, never_stop))


def test_an_mp4_that_claims_millions_of_frames_is_refused_without_indexing_them():
    data = encoded("ipod", "aac", 8000)
    sizes = data.index(b"stsz") + 8
    heap.trim()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    assert "audio" in refusal(data[:sizes] + struct.pack(">II", 1, 30_000_000) + data[sizes + 8 :])
    assert resident_bytes("VmHWM") - before < 100 << 20
