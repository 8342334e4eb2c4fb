"""Serves examples/assistant.yaml, asks it aloud about a picture, prints the answer, and keeps serving."""

import base64
import contextlib
import io
import subprocess
import sys
from pathlib import Path

import openai
from PIL import Image, ImageDraw

EXAMPLES = Path(__file__).parents[1] / "examples"
QUESTION = EXAMPLES / "question.mp3"  # "What is in this picture?", by Piper's LJ Speech voice (public domain)


def drawing() -> bytes:
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((96, 96, 416, 416), fill="red")
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def ask(url: str) -> None:
    """Sends the picture and the spoken question, and prints the answer as it streams."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    picture = base64.b64encode(drawing()).decode()
    speech = base64.b64encode(QUESTION.read_bytes()).decode()
    print("\nPicture:  a red circle, drawn just now")
    print("Question:", client.audio.transcriptions.create(model="whisper", file=QUESTION).text.strip(), "(spoken)")
    print("Answer:  ", end="", flush=True)
    for chunk in client.chat.completions.create(
        model="chat",
        messages=[
            {
                "role": "user",
                "content": [
                    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}},
                    {"type": "input_audio", "input_audio": {"data": speech, "format": "mp3"}},
                ],
            }
        ],
        temperature=0,
        max_tokens=60,
        stream=True,
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print(f"""

Still serving on {url}/v1, until Ctrl-C. Try:

  curl {url}/v1/chat/completions -H 'Content-Type: application/json' \\
    -d '{{"model": "chat", "messages": [{{"role": "user", "content": "What is the capital of France?"}}]}}'
""")


def main() -> int:
    """Runs the demo. Its arguments go to `quartet serve`."""
    print("Starting four workers and a gateway. The first run downloads about 700 MB of models.")
    command = [str(Path(sys.executable).with_name("quartet")), "serve", "-f", str(EXAMPLES / "assistant.yaml")]
    with subprocess.Popen([*command, *sys.argv[1:]], stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        try:
            with contextlib.suppress(KeyboardInterrupt):
                # The server's first line ends with its URL. One that fails to start prints none.
                announcement = server.stdout.readline()
                if announcement:
                    ask(announcement.split()[-1])
                    sys.stdout.flush()
                return server.wait()
            return 0
        finally:
            server.terminate()


if __name__ == "__main__":
    sys.exit(main())
