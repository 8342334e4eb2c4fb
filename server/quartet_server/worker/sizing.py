"""Whether a model fits, and how large its KV pool is."""

from dataclasses import dataclass

FILL = 0.75  # of the budget, for weights and pools; the rest is working memory
LEAST_CONTEXT = 256
CPU_PREFIX_TOKENS = 8192


@dataclass(frozen=True)
class Room:
    budget: int
    used: int
    """Measured, plus the pools that were promised and may not have been touched yet."""

    @property
    def free(self) -> int:
        return self.budget - self.used


def pool_pages(room: Room, sharers: int, page_bytes: int, least: int, most: int) -> int:
    """An equal share with the models still to load: at least what a short request needs, at most what can be used."""
    share = int(room.budget * FILL - room.used) // sharers
    return min(most, max(least, share // page_bytes))


def gibibytes(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
