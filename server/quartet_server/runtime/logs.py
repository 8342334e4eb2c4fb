"""The log format of every process, and the id that a request's lines have in all of them."""

import json
import logging
import os
import re
import secrets
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime

from quartet_server.contract.settings import LOG_FORMAT_VARIABLE

REQUEST_ID_HEADER = "x-request-id"
_PLAIN_ID = re.compile(r"[-A-Za-z0-9_.:]{1,64}")

request_id: ContextVar[str] = ContextVar("request_id", default="")
requests = logging.getLogger("quartet_server.requests")
"""The logger of the one line that each request gets when it ends."""


def adopt_request_id(headers: Mapping[str, str]) -> str:
    """Sets and returns this request's id: the caller's if it is plain enough for a header and a log, or a new one."""
    given = headers.get(REQUEST_ID_HEADER, "")
    request_id.set(given if _PLAIN_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}")
    return request_id.get()


class _JsonFormatter(logging.Formatter):
    """Writes a record as one line of JSON, with whatever was logged as `extra={"fields": ...}`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "request_id": request_id.get() or None,
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
            **getattr(record, "fields", {}),
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def configure_logging() -> None:
    """Sets up this process's log, as JSON or as text. Text is for a terminal, and has no line for each request."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("quartet_server").setLevel(logging.INFO)
    logging.captureWarnings(True)
    if os.environ.get(LOG_FORMAT_VARIABLE) == "json":
        logging.getLogger().handlers[0].setFormatter(_JsonFormatter())
    else:
        requests.setLevel(logging.WARNING)
