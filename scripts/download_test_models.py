"""Puts the models of the cluster tests in the Hugging Face cache, and prints its path. Their pods read it offline."""

import re
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from quartet_server.contract.settings import HubSource
from quartet_server.worker.sources import fetch

for repo in re.findall(r'hf://([^"]+)', (Path(__file__).parents[1] / "examples/many-models.yaml").read_text()):
    fetch(HubSource(repo=repo))
print(HF_HUB_CACHE)
