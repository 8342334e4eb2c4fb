"""On a rank's PYTHONPATH, it has each pass ask for impossible memory while it has more rows than a file allows."""

import os
import sys
from pathlib import Path

if "quartet_server.rank" in sys.orig_argv:
    import torch

    from quartet_server.kernels.cpu.matrix import PackedMatrix

    control, fused = Path(os.environ["STARVING"]), PackedMatrix.fused

    def starving(self, inputs, *more, **named):
        """The file holds the most rows, how many times to fail, and perhaps the one rank that does."""
        most, times, *rank = control.read_text().split() if control.exists() else (0, 0)
        if int(times) and inputs[..., 0].numel() > int(most) and set(rank) <= set(sys.orig_argv):
            control.write_text(" ".join([most, str(int(times) - 1), *rank]))
            torch.empty(1 << 60, dtype=torch.uint8)
        return fused(self, inputs, *more, **named)

    PackedMatrix.fused = starving
