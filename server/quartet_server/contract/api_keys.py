"""The format of an entry of a key Secret."""


def keys_in(entry: bytes) -> list[str]:
    """Returns an entry's keys, one on each line. A comment must not become a key."""
    lines = (line.strip() for line in entry.decode("utf-8-sig", errors="replace").splitlines())
    return [line for line in lines if line and not line.startswith("#")]
