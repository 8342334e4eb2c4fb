"""Makes a rank run out of memory on demand. A test puts this folder on the rank's PYTHONPATH.

The variable FAILING_ALLOCATOR_FILE names a control file, which holds up to three words: the most rows that a product
may have, how many more times to fail, and perhaps the one rank that fails. A product with more rows asks for impossible
memory.
"""

import os
import sys
from pathlib import Path

if "quartet_server.rank" in sys.orig_argv:
    import torch

    from quartet_server.kernels.cpu.matrix import PackedMatrix

    control_file = Path(os.environ["FAILING_ALLOCATOR_FILE"])
    real_fused = PackedMatrix.fused

    def fail_if_told_to(inputs):
        if not control_file.exists():
            return
        most_rows, failures_left, *only_rank = control_file.read_text().split()
        applies_to_this_rank = set(only_rank) <= set(sys.orig_argv)
        if int(failures_left) and inputs[..., 0].numel() > int(most_rows) and applies_to_this_rank:
            control_file.write_text(" ".join([most_rows, str(int(failures_left) - 1), *only_rank]))
            torch.empty(1 << 60, dtype=torch.uint8)

    def fused_or_out_of_memory(self, inputs, *args, **kwargs):
        fail_if_told_to(inputs)
        return real_fused(self, inputs, *args, **kwargs)

    PackedMatrix.fused = fused_or_out_of_memory
