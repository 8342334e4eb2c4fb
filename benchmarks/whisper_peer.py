"""Serves faster-whisper behind OpenAI's route. Its Python needs faster-whisper, transformers and aiohttp."""

import argparse
import io
import os
import tempfile

from aiohttp import web
from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(arguments.model, copy_files=["tokenizer.json"]).convert(folder, force=True)
        model = WhisperModel(folder, "cpu", compute_type="float32", cpu_threads=len(os.sched_getaffinity(0)))

    async def transcribe(request: web.Request) -> web.Response:
        upload = (await request.post())["file"]
        assert isinstance(upload, web.FileField)
        # Unless it is told the language, faster-whisper runs its encoder a second time to find it.
        segments, _ = model.transcribe(
            io.BytesIO(upload.file.read()), language="en", beam_size=1, temperature=0, without_timestamps=True
        )
        return web.json_response({"text": "".join(segment.text for segment in segments)})

    async def models(_: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": arguments.model}]})

    app = web.Application(client_max_size=1 << 26)
    app.add_routes([web.post("/v1/audio/transcriptions", transcribe), web.get("/v1/models", models)])
    web.run_app(app, host="127.0.0.1", port=arguments.port)


if __name__ == "__main__":
    main()
