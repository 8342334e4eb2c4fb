"""Lets a test hold up a rank's loads and slow its steps. A test puts this folder on the rank's PYTHONPATH.

The variable GATED_RANK_FOLDER names a folder. While it has a file `hold`, the rank whose flag that file holds, such as
`--rank=1`, reads no tensor, and says so by writing `held`. While it has a file `slow`, every decoding step is slow.
"""

import os
import sys
import time
from pathlib import Path

if "quartet_server.rank" in sys.orig_argv:
    from quartet_server.models.llama import LlamaDecoder

    folder = Path(os.environ["GATED_RANK_FOLDER"])
    real_read_layer = LlamaDecoder._read_layer
    real_forward = LlamaDecoder.forward

    def read_layer_when_allowed(self, *arguments):
        if (folder / "hold").exists() and (folder / "hold").read_text() in sys.orig_argv:
            (folder / "held").touch()
            while (folder / "hold").exists():
                time.sleep(0.02)
        return real_read_layer(self, *arguments)

    def slow_forward(self, *arguments):
        if (folder / "slow").exists():
            time.sleep(0.2)
        return real_forward(self, *arguments)

    LlamaDecoder._read_layer = read_layer_when_allowed
    LlamaDecoder.forward = slow_forward
