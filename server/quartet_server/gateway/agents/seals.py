"""A thought as an opaque text, for the fields that clients send back unread. It is encoded, and is no secret."""

import base64

_PREFIX = "quartet:"


def seal(thought: str) -> str:
    return _PREFIX + base64.b64encode(thought.encode()).decode()


def unseal(sealed: str) -> str:
    """Returns the thought, or nothing for what another provider has sealed."""
    if not sealed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(sealed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
