"""Putting an error of the file system into words, with its remedy."""

import errno
import os
import shutil
import stat
from pathlib import Path


def explain_read_error(error: OSError) -> str:
    """Says why a model's file cannot be read."""
    if not error.filename:
        return f"Its files cannot be read: {error.strerror or error}."
    path = Path(os.fsdecode(error.filename))
    if not isinstance(error, PermissionError):
        return f"{path} cannot be read: {error.strerror}."
    return (
        f"{path} cannot be read: {_ownership(path)}. Make the model's files readable (chmod -R a+rX), "
        "or set runAsUser or supplementalGroups in podTemplate's securityContext to match their owner."
    )


def explain_write_error(error: OSError, cache: Path) -> str:
    """Says why the hub's cache, whose root is `cache`, cannot be written."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk of {cache} is full. Make room there, or give hub.cacheClaim a larger claim."
    if error.errno == errno.EROFS:
        return f"the cache {cache} is read-only. Give hub.cacheClaim a claim that can be written."
    if not isinstance(error, PermissionError):
        return f"the cache {cache} cannot be written: {error}."
    path = Path(os.fsdecode(error.filename or cache))
    return (
        f"the cache cannot be used: {_ownership(path)}. Many ReadWriteMany volumes do not apply fsGroup. "
        f"Give the claim's files to the pod's user (chown -R {os.geteuid()}), "
        "or set runAsUser or supplementalGroups in podTemplate's securityContext to match their owner."
    )


def free_bytes(path: Path) -> int | None:
    """The room on the disk that holds a path, or that would hold it. A volume over a bucket may tell no size."""
    usage = shutil.disk_usage(_nearest_visible(path))
    return usage.free if usage.total else None


def _ownership(path: Path) -> str:
    """Names the owner and the mode of what bars the way to a path, and the user that this process runs as."""
    obstacle = _nearest_visible(path)
    status = obstacle.stat()
    groups = ", ".join(map(str, sorted({os.getegid(), *os.getgroups()})))
    return (
        f"{obstacle} has the owner {status.st_uid}:{status.st_gid} and the mode {stat.S_IMODE(status.st_mode):04o}, "
        f"and the pod runs as user {os.geteuid()}, in the groups {groups}"
    )


def _nearest_visible(path: Path) -> Path:
    """The path itself, or else the last folder on the way to it that exists and that this user can reach."""
    path = Path(os.path.realpath(path))
    return next(filter(os.path.exists, (path, *path.parents)))  # `Path.exists` raises where it may not look
