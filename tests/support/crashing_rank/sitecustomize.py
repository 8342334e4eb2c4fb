"""Gives a rank bugs that certain inputs set off. A test puts this folder on the rank's PYTHONPATH.

The token in CRASHING_RANK_TOKEN ends the rank, as does a picture 77 pixels wide. The token after it ends the whole pod,
as the kernel does when a container passes its memory limit. Each crash adds a line to the file in CRASHING_RANK_LOG.
After a crash the second model is slow to load, so that requests for the first come back while it does.
"""

import os
import signal
import sys
import time
from pathlib import Path

if "quartet_server.rank" in sys.orig_argv:
    from PIL import Image

    from quartet_server.models.llama import LlamaDecoder
    from quartet_server.rank.loader import Loader

    fatal_token = int(os.environ["CRASHING_RANK_TOKEN"])
    real_forward = LlamaDecoder.forward
    real_open = Image.open
    real_read = Loader._read_weights
    crashes = Path(os.environ["CRASHING_RANK_LOG"])

    def crash(pid):
        with crashes.open("a") as log:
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

    def read_slowly(self, plan, fingerprint):
        if plan.model.name == "llava" and crashes.exists():
            time.sleep(1.5)
        return real_read(self, plan, fingerprint)

    Loader._read_weights = read_slowly
    LlamaDecoder.forward = forward_or_crash
    Image.open = open_or_crash
