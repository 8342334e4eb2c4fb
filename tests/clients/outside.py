"""Runs clients that are installed outside .venv, and gives them a trained model that calls tools."""

import asyncio
import json
import os
from pathlib import Path

from quartet_server.contract.settings import HubSource
from quartet_server.storage.download import fetch

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def greedy_granite(folder):
    """These clients send no temperature and no seed, so the model's defaults make a test repeatable."""
    for file in Path(fetch(HubSource(repo=GRANITE))).iterdir():
        if file.name == "generation_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"do_sample": False}))
        else:
            (folder / file.name).symlink_to(file)
    return {"name": "granite", "uri": f"file://{folder}", "defaults": {"sampling": "checkpoint"}}


async def run_client(command, url, model, home):
    """Returns the last line that the client prints. Whatever it asks of another host goes to a proxy that hangs up."""
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as proxy:
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "MODEL": model,
            "OPENAI_BASE_URL": f"{url}/v1",
            "ANTHROPIC_BASE_URL": f"{url}/v1" if command[0] == "node" else url,
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "unused"),
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "ORT_DISABLE_TELEMETRY": "1",
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"),
            "NO_PROXY": "127.0.0.1",
        }
        process = await asyncio.create_subprocess_exec(
            *command, cwd=home, env=environment, stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE
        )
        try:
            output, _ = await process.communicate()
        finally:
            if process.returncode is None:
                process.terminate()
    assert process.returncode == 0, output
    return output.decode().splitlines()[-1]
