"""What the tests send to a gateway. A request starts at once, so that a test can act while it runs."""

import asyncio
import base64


def image(data=b"abc", **options):
    return {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(data).decode()}", **options}}


def audio(words=b"what"):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(words).decode(), "format": "wav"}}


def ask(gateway, *parts, model="org/chat", **options):
    messages = [{"role": "user", "content": list(parts) or "hi"}]
    return asyncio.ensure_future(gateway.client.chat.completions.create(model=model, messages=messages, **options))


async def said(asking):
    return (await asking).choices[0].message.content


async def text_of(stream):
    chunks = [chunk async for chunk in await stream]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def transcribe(gateway, words=b"hello", **options):
    return asyncio.ensure_future(gateway.client.audio.transcriptions.create(model="speech", file=words, **options))
