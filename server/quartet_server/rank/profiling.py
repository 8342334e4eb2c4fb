"""Looking into every rank of a group: its device's memory, and where its time goes."""

import tempfile
from pathlib import Path

import torch

from quartet_server.distributed.group import Mirrored, Team, mirrored
from quartet_server.wire.rank_messages import Accelerator


class Probe(Mirrored):
    def __init__(self, team: Team, device: torch.device) -> None:
        super().__init__(team, "probe")
        self._device = device
        self._profiler: torch.profiler.profile | None = None

    @mirrored
    def accelerators(self) -> list[Accelerator]:
        """It returns only once every rank has answered."""
        own = None
        if (device := self._device).type == "cuda":
            torch.cuda.synchronize(device)  # raises if the device has failed for good, which ends the rank
            free, total = torch.cuda.mem_get_info(device)
            own = Accelerator(str(device), total, total - free, torch.cuda.memory_reserved(device))
        return [Accelerator(*fields) for fields in self.team.share(own) if fields]

    @mirrored
    def start_profile(self) -> None:
        self._profiler = torch.profiler.profile()
        self._profiler.start()

    @mirrored
    def stop_profile(self) -> list[bytes]:
        """Each rank's Chrome trace, gzipped."""
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return []
        profiler.stop()
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(str(file := Path(folder, "trace.json.gz")))
            return self.team.share(file.read_bytes())
