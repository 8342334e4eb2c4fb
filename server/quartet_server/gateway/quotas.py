"""Limits on a caller's requests and tokens a minute, as token buckets. Each gateway counts for itself."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from quartet_server.contract.settings import CallerSettings
from quartet_server.wire.errors import ServingError

MINUTE = 60
UNITS = ("requests", "tokens")
HEADERS = [f"x-ratelimit-{figure}-{unit}" for unit in UNITS for figure in ("limit", "remaining", "reset")]


class RateLimitError(ServingError):
    def __init__(self, message: str, retry_seconds: int) -> None:
        super().__init__(429, message, code="rate_limit_exceeded")
        self.retry_seconds = retry_seconds


@dataclass
class Bucket:
    """Holds a minute's allowance, and refills evenly. It can be overdrawn, and the debt is then paid off first."""

    limit: int
    _spent: float = 0
    _spent_at: float = 0

    def spent(self, now: float) -> float:
        return max(0, self._spent - (now - self._spent_at) * self.limit / MINUTE)

    def spend(self, amount: int, now: float) -> None:
        self._spent = self.spent(now) + amount
        self._spent_at = now

    def seconds_until(self, allowance: int, now: float) -> float:
        """Returns how long it is until the bucket holds this much."""
        return max(0, self.spent(now) + allowance - self.limit) * MINUTE / self.limit


class Allowance(NamedTuple):
    name: str
    limit: int
    remaining: int
    reset_seconds: float
    """The time until the bucket is full."""


class Quota:
    """One caller's buckets. A request's tokens are known only at its end, so it is let in while any are left."""

    def __init__(self) -> None:
        self._buckets: dict[str, Bucket] = {}

    def configure(self, settings: CallerSettings, now: float) -> None:
        """Sets the limits. What has been spent under the old ones still counts."""
        old_buckets = self._buckets
        limits = zip(UNITS, (settings.requests_per_minute, settings.tokens_per_minute), strict=True)
        self._buckets = {
            unit: Bucket(limit, old_buckets[unit].spent(now) if unit in old_buckets else 0, now)
            for unit, limit in limits
            if limit
        }

    def has_room(self, now: float) -> bool:
        return not any(bucket.seconds_until(1, now) for bucket in self._buckets.values())

    def admit(self, now: float) -> None:
        """Counts a request, or raises `RateLimitError`. One that is refused costs nothing."""
        waits = {unit: bucket.seconds_until(1, now) for unit, bucket in self._buckets.items()}
        if any(waits.values()):
            unit = max(waits, key=waits.__getitem__)
            seconds = math.ceil(waits[unit])
            limit = self._buckets[unit].limit
            raise RateLimitError(
                f"This key's limit of {limit} {unit} a minute is used up. Try again in {seconds}s.", seconds
            )
        self._spend("requests", 1, now)

    def charge(self, tokens: int, now: float) -> None:
        self._spend("tokens", tokens, now)

    def allowances(self, now: float) -> list[Allowance]:
        return [
            Allowance(
                unit, each.limit, max(0, math.floor(each.limit - each.spent(now))), each.seconds_until(each.limit, now)
            )
            for unit, each in self._buckets.items()
        ]

    def headers(self, now: float) -> dict[str, str]:
        """Returns the headers by which OpenAI tells of limits."""
        headers = {}
        for unit, limit, remaining, reset_seconds in self.allowances(now):
            headers[f"x-ratelimit-limit-{unit}"] = str(limit)
            headers[f"x-ratelimit-remaining-{unit}"] = str(remaining)
            headers[f"x-ratelimit-reset-{unit}"] = _duration(reset_seconds)
        return headers

    def _spend(self, unit: str, amount: int, now: float) -> None:
        if unit in self._buckets:
            self._buckets[unit].spend(amount, now)


def _duration(seconds: float) -> str:
    """Writes a time as in `1m26.4s`."""
    minutes, milliseconds = divmod(math.ceil(1000 * seconds), 1000 * MINUTE)
    return f"{minutes}m" * bool(minutes) + f"{milliseconds / 1000:g}s"
