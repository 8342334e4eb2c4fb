"""Looking into every rank of a replica: its device's memory, and where its time goes."""

import tempfile
from pathlib import Path

import torch

from quartet_server.distributed.group import GroupMember, TensorParallelGroup, broadcast_to_followers
from quartet_server.wire.rank_messages import Accelerator


class RankProfiler(GroupMember):
    """Measures each rank, and gathers the results on the leader."""

    def __init__(self, tp_group: TensorParallelGroup, device: torch.device, is_shared: bool = False) -> None:
        super().__init__(tp_group, "probe")  # its calls have this name in a profile
        self._device = device
        self._is_shared = is_shared
        self._torch_profile: torch.profiler.profile | None = None

    @broadcast_to_followers
    def accelerators(self) -> list[Accelerator]:
        """Returns the memory of each rank's GPU. It waits for every rank, even on a CPU, and so shows a hang."""
        device = self._device
        accelerator = None
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # raises if the device has failed for good, which ends the rank
            free, total = torch.cuda.mem_get_info(device)
            accelerator = Accelerator(
                str(device), total, total - free, torch.cuda.memory_reserved(device), self._is_shared
            )
        return [Accelerator(*fields) for fields in self.tp_group.all_gather(accelerator) if fields]

    @broadcast_to_followers
    def start_profile(self) -> None:
        self._torch_profile = torch.profiler.profile()
        self._torch_profile.start()

    @broadcast_to_followers
    def stop_profile(self) -> list[bytes]:
        """Returns each rank's Chrome trace, gzipped."""
        profile = self._torch_profile
        if profile is None:
            return []
        self._torch_profile = None
        profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            trace_file = Path(folder, "trace.json.gz")
            profile.export_chrome_trace(str(trace_file))
            return self.tp_group.all_gather(trace_file.read_bytes())
