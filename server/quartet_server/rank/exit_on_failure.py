"""Ending a rank when work that it cannot do without has stopped. This is used before torch is imported."""

import contextlib
import os
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def exit_on_failure() -> Iterator[None]:
    """Wraps work that should never end. If it does, in any thread, the process exits and its replica is restarted."""
    try:
        yield
    except ConnectionError:
        pass  # another process ended first, and the parent will name that one
    except BaseException:
        traceback.print_exc()
    os._exit(1)
