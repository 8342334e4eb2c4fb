"""Why a model's files could not be had or used, and whether trying again can help."""

from typing import Literal

from quartet_server.wire.errors import ServingError

Outlook = Literal["passing", "lasting", "final"]
"""A passing error may go by itself, and a lasting one if somebody mends its cause. A final one needs another spec."""


class SourceError(ServingError):
    """A model's files cannot be fetched, read or served. The message is for the resource's status."""

    def __init__(self, message: str, outlook: Outlook = "lasting") -> None:
        super().__init__(503, message)
        self.outlook = outlook
