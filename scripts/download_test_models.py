"""Puts the models of the cluster tests in the Hugging Face cache, and prints its path. Their pods read it offline."""

from huggingface_hub.constants import HF_HUB_CACHE

from quartet_server.contract.settings import HubSource
from quartet_server.worker.sources import fetch

for repo in ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-tiny"):
    fetch(HubSource(repo=repo))
print(HF_HUB_CACHE)
