"""Something that happened to a deployment: an Event on a cluster, and a line of the log in `quartet serve`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    reason: str
    message: str
    warning: bool = False
