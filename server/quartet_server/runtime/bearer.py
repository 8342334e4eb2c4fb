"""Checking a caller's secret."""

import hmac
from collections.abc import Iterable, Mapping


def has_bearer_token(headers: Mapping[str, str], secrets: Iterable[str]) -> bool:
    """Tells whether the request bears one of the secrets. All are compared, in constant time, so timing shows none."""
    scheme, _, given = headers.get("authorization", "").partition(" ")
    matches = [hmac.compare_digest(given.strip().encode(), secret.encode()) for secret in secrets]
    return scheme.lower() == "bearer" and any(matches)
