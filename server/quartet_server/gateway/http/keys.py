"""The API keys that a gateway takes, and whose each one is."""

import contextlib
import logging
import os
import time
from pathlib import Path

from quartet_server.contract.api_keys import keys_in
from quartet_server.contract.settings import API_KEY_VARIABLE
from quartet_server.gateway.callers import Callers

log = logging.getLogger(__name__)

REREAD_SECONDS = 1


class ApiKeys:
    """Keys come from the environment, and from a mounted Secret, in which each entry is named for its caller."""

    def __init__(self, folder: str | None, callers: Callers) -> None:
        self._folder = folder
        self._callers = callers
        self._environment_keys = dict.fromkeys(os.environ.get(API_KEY_VARIABLE, "").split(), "")
        self._caller_by_key = self._environment_keys
        self._read_at = -float("inf")
        self._warnings: set[str] = set()

    @property
    def are_required(self) -> bool:
        """A Secret that holds no key lets nobody in."""
        return bool(self._folder or self._environment_keys)

    def caller_by_key(self) -> dict[str, str]:
        if self._folder and time.monotonic() - self._read_at > REREAD_SECONDS:
            with contextlib.suppress(OSError):  # the kubelet is swapping the files, so the last keys stand
                files = sorted(path for path in Path(self._folder).iterdir() if path.is_file())
                self._take({file.name: keys_in(file.read_bytes()) for file in files})
                self._read_at = time.monotonic()
        return self._caller_by_key

    def _take(self, keys_by_caller: dict[str, list[str]]) -> None:
        warnings = {
            f'gateway.callers lists "{name}", but no entry of the key Secret has that name.'
            for name in self._callers.listed - keys_by_caller.keys()
        }
        caller_by_key: dict[str, str] = {}
        for name, keys in keys_by_caller.items():
            for key in keys:
                owner = caller_by_key.setdefault(key, name)
                if owner != name:
                    warnings.add(f'"{owner}" and "{name}" have the same API key, which counts as that of "{owner}".')
        for warning in sorted(warnings - self._warnings):
            log.warning("%s", warning)
        self._warnings = warnings
        self._caller_by_key = self._environment_keys | caller_by_key
