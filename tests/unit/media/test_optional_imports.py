"""A machine without PyAV and pi_heif can import the whole server, and read PNG and JPEG images."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def run_without(packages, script):
    """Runs a script in a new interpreter, in which importing any of these packages fails."""
    block = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))\n"
    result = subprocess.run([sys.executable, "-c", block + script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_every_module_imports_and_common_images_decode_without_av_and_pi_heif():
    script = """
import importlib, importlib.util, io, pkgutil
from PIL import Image
import quartet_server
from quartet_server.media.images import decode_image

for module in pkgutil.walk_packages(quartet_server.__path__, "quartet_server."):
    try:
        if importlib.util.find_spec(module.name).origin.endswith(".py"):  # the native kernels are not extensions
            importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        if error.name != "triton":  # only builds of torch for a GPU bring it
            raise

for image_format in ("PNG", "JPEG"):
    file = io.BytesIO()
    Image.new("RGB", (3, 2)).save(file, image_format)
    assert decode_image(file.getvalue()).size == (3, 2)
"""
    run_without(["av", "pi_heif", "onnxruntime", "silero_vad"], script)


def test_the_tiny_checkpoints_can_be_listed_without_the_packages_that_only_some_need():
    packages = ["av", "pi_heif", "soundfile", "mistral_common", "gliclass", "sentence_transformers"]
    run_without(packages, "import tests.support.families, tests.support.zoo")
