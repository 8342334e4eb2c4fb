"""Puts the models of the cluster tests in the Hugging Face cache, and prints its path. Their pods read it offline."""

import re
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from quartet_server.contract.settings import HubSource
from quartet_server.storage.download import fetch

EXAMPLES = Path(__file__).parents[1] / "examples"

for example in ("many-models", "voice"):
    manifest = (EXAMPLES / f"{example}.yaml").read_text()
    for path in re.findall(r'hf://([^"\s]+)', manifest):
        owner, name, *folders = path.split("/")
        fetch(HubSource(repo=f"{owner}/{name}", path="/".join(folders)))
print(HF_HUB_CACHE)
