"""How far a download has come."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class DownloadProgress(NamedTuple):
    """The bytes that have arrived of the files that a pod needs."""

    arrived: int = 0
    total: int = 0
    """0 until it is known which weights the pod needs."""

    @property
    def share(self) -> float:
        return min(1.0, self.arrived / self.total) if self.total else 0.0


class ProgressMeter:
    """Adds up the progress of a model's files, and tells `listener`. What it tells never falls."""

    def __init__(self, listener: Callable[[DownloadProgress], object]) -> None:
        self._listener = listener
        self._sizes: dict[Path, int] = {}
        self._arrived: dict[Path, int] = {}
        self._all_arrived = 0
        self._total = 0
        self._lock = threading.Lock()  # each file arrives on a thread of its own

    def expect(self, path: Path, size: int) -> None:
        self._sizes[path] = size

    def close_list(self) -> None:
        """Makes the total known. A share of an earlier, smaller total would later run backwards."""
        self._total = sum(self._sizes.values())
        self._listener(DownloadProgress(self._all_arrived, self._total))

    def note(self, path: Path, arrived: int) -> None:
        with self._lock:
            gain = arrived - self._arrived.get(path, 0)
            if gain > 0:
                self._arrived[path] = arrived
                self._all_arrived += gain
                self._listener(DownloadProgress(self._all_arrived, self._total))
