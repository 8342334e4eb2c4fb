"""Work without which a rank is of no use."""

import contextlib
import os
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def vital() -> Iterator[None]:
    """When this block ends, in whichever thread, so does the process. Its parent then restarts the group."""
    try:
        yield
    except ConnectionError:
        pass  # another process ended first, and the parent will name that one
    except BaseException:
        traceback.print_exc()
    os._exit(1)
