"""Words an error of transformers or of the file system for someone who runs the image, and cannot change its code."""

import re

from quartet_server.storage.permissions import explain_read_error

# transformers writes "requires the timm library", and others "pip install sentencepiece".
_PACKAGE = re.compile(r"No module named '([\w-]+)|requires the ([\w-]+) library|pip install (?:-\S+ )*[\"'`]?([\w-]+)")

REMOTE_CODE_REMEDY = (
    "Quartet runs no code from a checkpoint. Use one in transformers' own format, whose name often ends in -hf."
)


def explain(error: Exception) -> str:
    """Says why a model failed to load, given an error that is not a `LoadError`."""
    if isinstance(error, OSError) and error.errno:
        return explain_read_error(error)
    if "trust_remote_code" in str(error):
        return f"The checkpoint needs Python code of its own. {REMOTE_CODE_REMEDY}"
    package = missing_package(error)
    if package:
        return (
            f"The model needs the Python package {package}, which the server's image does not have. "
            "Use another model, or build an image from the server's that adds the package."
        )
    return f"{type(error).__name__}: {error}"


def missing_package(error: BaseException | None) -> str | None:
    """Returns the package whose absence caused an error, if that is its cause."""
    while error is not None:
        match = _PACKAGE.search(str(error)) if isinstance(error, ImportError) else None
        if match:
            return next(filter(None, match.groups())).lower()
        error = error.__cause__
    return None
