"""Checking a caller's secret."""

import hmac
from collections.abc import Iterable, Mapping


def borne_secret(headers: Mapping[str, str], secrets: Iterable[str]) -> str | None:
    """Returns the secret that the request bears, if any. All are compared, in constant time, so timing shows none."""
    scheme, _, given = headers.get("authorization", "").partition(" ")
    matches = [secret for secret in secrets if hmac.compare_digest(given.strip().encode(), secret.encode())]
    return matches[0] if matches and scheme.lower() == "bearer" else None


def has_bearer_token(headers: Mapping[str, str], secrets: Iterable[str]) -> bool:
    return borne_secret(headers, secrets) is not None
