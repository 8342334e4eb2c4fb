"""The gateway's process: `python -m quartet_server.gateway --settings FILE`."""

import os

from quartet_server.contract.signals import exit_on_sigterm

if __name__ == "__main__":
    exit_on_sigterm()  # before the imports, which can take seconds

    from quartet_server.contract.settings import GatewaySettings
    from quartet_server.gateway.app import start
    from quartet_server.runtime import heap
    from quartet_server.runtime.process import run

    # Each prompt is tokenised alone, so the library's pool, a thread for each of the node's cores, would only idle.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    heap.keep_small()
    run(GatewaySettings, start)
