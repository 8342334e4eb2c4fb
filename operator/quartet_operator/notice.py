"""Something that happened to a deployment: an Event on a cluster, and a line of the log in `quartet serve`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    """A notice has the reason, the message and the severity of a Kubernetes Event."""

    reason: str
    message: str
    warning: bool = False
