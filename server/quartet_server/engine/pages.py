"""Who has which pages of a KV pool."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Reservation:
    limit: int
    pages: list[int] = field(default_factory=list)


class PageAllocator:
    """Room is promised when a request is admitted, and pages are handed out only as it grows.

    The pages that were freed last go out first, so a large pool under a light load leaves most memory untouched.
    """

    def __init__(self, pages: int) -> None:
        self.total = pages
        self.reserved = 0
        self._free = list(reversed(range(pages)))

    def reserve(self, pages: int) -> Reservation | None:
        if self.reserved + pages > self.total:
            return None
        self.reserved += pages
        return Reservation(pages)

    def grow(self, reservation: Reservation, pages: int) -> None:
        """Give it at least this many."""
        if pages > reservation.limit:
            raise ValueError(f"{pages} pages are wanted, but {reservation.limit} were reserved.")
        while len(reservation.pages) < pages:
            reservation.pages.append(self._free.pop())

    def release(self, reservation: Reservation) -> None:
        """Harmless when done twice."""
        self._free.extend(reversed(reservation.pages))
        self.reserved -= reservation.limit
        reservation.limit, reservation.pages = 0, []
