"""Gives a rank bugs that certain inputs set off. A test puts this folder on the rank's PYTHONPATH.

The token in CRASHING_RANK_TOKEN ends the rank, as does a picture 77 pixels wide. The token after it ends the whole pod,
as the kernel does when a container passes its memory limit. Each crash adds a line to the file in CRASHING_RANK_LOG.
"""

import os
import signal
import sys
from pathlib import Path

if "quartet_server.rank" in sys.orig_argv:
    from PIL import Image

    from quartet_server.models.llama import LlamaDecoder

    fatal_token = int(os.environ["CRASHING_RANK_TOKEN"])
    real_forward = LlamaDecoder.forward
    real_open = Image.open

    def crash(pid):
        with Path(os.environ["CRASHING_RANK_LOG"]).open("a") as log:
            log.write(f"{sys.orig_argv[3:]}\n")
        os.kill(pid, signal.SIGKILL)
        signal.pause()

    def forward_or_crash(self, step, pool):
        if fatal_token in step.ids:
            crash(os.getpid())
        if fatal_token + 1 in step.ids:
            crash(os.getppid())
        return real_forward(self, step, pool)

    def open_or_crash(*args, **kwargs):
        image = real_open(*args, **kwargs)
        if image.width == 77:
            crash(os.getpid())
        return image

    LlamaDecoder.forward = forward_or_crash
    Image.open = open_or_crash
