"""How far a download has come."""

from typing import NamedTuple


class DownloadProgress(NamedTuple):
    """The bytes that have arrived of the files that a pod needs."""

    arrived: int = 0
    total: int = 0
    """0 until it is known which weights the pod needs."""

    @property
    def share(self) -> float:
        return min(1.0, self.arrived / self.total) if self.total else 0.0
