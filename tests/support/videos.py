"""Video files with known frames."""

import base64
import io
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction

import av
import numpy as np
from PIL import Image

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PHOTOS = ("photos/chelsea.png", "photos/coffee.png", "photos/rocket.jpg")
SLIDE_QUESTION = "What is in this video?"


def encode_video(frames, rate=10, container="mp4", codec="libx264", times=None, rotation=0, **options):
    """Returns a file of these RGB arrays. `times` has each one's millisecond, for a rate that varies."""
    if codec == "libsvtav1" and os.geteuid() == 0:
        # As root, this encoder gives the calling thread real-time priority for good. All later threads and pods would
        # inherit that, and could starve the machine.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_encode_as_nobody, frames, rate, container, codec, times, rotation, **options).result()
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate)
        stream.height, stream.width, _ = frames[0].shape
        stream.pix_fmt = options.pop("pix_fmt", "yuv420p")
        stream.options = options
        if times:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = times[number] if times else number
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def _encode_as_nobody(*arguments, **options):
    os.setuid(65534)
    return encode_video(*arguments, **options)


def lossless(frames, rate):
    """Returns a file whose frames decode to the same bytes on every machine."""
    return encode_video(frames, rate, "mp4", "libx264rgb", pix_fmt="rgb24", qp="0", g="8", preset="ultrafast")


def noise_clip(count=26, rate=5, size=(112, 80)):
    frames = np.random.default_rng(count).integers(256, size=(count, size[1] // 8, size[0] // 8, 3), dtype=np.uint8)
    return lossless(list(frames.repeat(8, axis=1).repeat(8, axis=2)), rate)


def slide_show(paths, seconds=2, rate=4):
    """Returns a clip that shows each photo for some seconds."""
    photos = [np.asarray(Image.open(path).convert("RGB").resize((480, 360))) for path in paths]
    return lossless([photo for photo in photos for _ in range(seconds * rate)], rate)


def video_part(file, **options):
    url = f"data:video/mp4;base64,{base64.b64encode(file).decode()}"
    return {"type": "video_url", "video_url": {"url": url, **options}}


def pixel_digest(pixels):
    """Returns a few seeded random sums of a tensor, which move if any of its numbers moves or changes places."""
    numbers = pixels.flatten().double().numpy()
    return [round(float(np.random.default_rng(seed).standard_normal(len(numbers)) @ numbers), 4) for seed in range(3)]
