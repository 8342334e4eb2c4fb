"""Stopping a process that is still starting. This imports nothing slow, so that it can come first."""

import os
import signal


def exit_on_sigterm(code: int = 0) -> None:
    """Makes SIGTERM end the process at once, until a handler that drains takes this one's place.

    The kernel drops a signal that a container's first process has no handler for. Kubernetes sends only one, so the pod
    would run on for its whole grace period.
    """
    signal.signal(signal.SIGTERM, lambda *_: os._exit(code))
