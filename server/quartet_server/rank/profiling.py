"""Looking into every rank of a group: its device's memory, and where its time goes."""

import tempfile
from pathlib import Path

import torch

from quartet_server.distributed.group import GroupMember, TensorParallelGroup, broadcast_to_followers
from quartet_server.wire.rank_messages import Accelerator


class Probe(GroupMember):
    def __init__(self, tp_group: TensorParallelGroup, device: torch.device) -> None:
        super().__init__(tp_group, "probe")
        self._device = device
        self._profiler: torch.profiler.profile | None = None

    @broadcast_to_followers
    def accelerators(self) -> list[Accelerator]:
        """It returns only once every rank has answered."""
        own = None
        if (device := self._device).type == "cuda":
            torch.cuda.synchronize(device)  # raises if the device has failed for good, which ends the rank
            free, total = torch.cuda.mem_get_info(device)
            own = Accelerator(str(device), total, total - free, torch.cuda.memory_reserved(device))
        return [Accelerator(*fields) for fields in self.tp_group.share(own) if fields]

    @broadcast_to_followers
    def start_profile(self) -> None:
        self._profiler = torch.profiler.profile()
        self._profiler.start()

    @broadcast_to_followers
    def stop_profile(self) -> list[bytes]:
        """Each rank's Chrome trace, gzipped."""
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return []
        profiler.stop()
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(str(file := Path(folder, "trace.json.gz")))
            return self.tp_group.share(file.read_bytes())
